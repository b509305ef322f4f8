"""Random searches whose loss and optimizer use their floats in every way that Python allows."""

import dataclasses
import functools
import math
from random import Random

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import abreast as ab
from tests.fuzz.packs import poisoned
from tests.helpers import assert_close

EPOCHS = 3
X = np.random.default_rng(0).standard_normal((6, 3)).astype(np.float32)
# Each is a number of about 1 or less. `{F}` is another such number; `a` and `b` are entries.
ARITHMETIC = [
    *("a", "b", "pair[1]", "({F} * {F})", "(1 - {F} / 2)", "abs(-{F})", "({F} ** 2)"),
    *("(0.5 ** {F})", "((1 - near_one) * 1000)", "({F} % 0.3)", "(np.float64(0.5) * {F})"),
    *("(1 / (1 + {F}))", "(np.float32(0.5) * {F})", "({F} // 0.25 / 4)"),
]
PLAIN_USES = [
    *("({F} if a > 0.3 else 0.25)", "({F} if b else 0.125)", "min({F}, 0.4)", "math.sqrt(abs(a))"),
    *("np.tanh({F})", "float({F})", "round({F}, 1)", "(int(10 * a) / 10)", "(len(f'{{a}}') / 20)"),
    *("{{0.1: 0.7, 0.5: 0.2}}.get(a, 0.4)", "logged({F})", "(0.5 * a.is_integer())"),
    *("(a if isinstance(a, float) and a == 0.5 else 0.1)", "(b if type(b) is float else 0.3)"),
    *(
        "caught(lambda: float(a), 0.9)",
        "(jnp.int32(290 * a) / 290)",
        "(1 - jax.tree.leaves([near_one])[0]) * 1000",
    ),
]
TERMS = [
    *("({F} * {T})", "({T} / (1 + {F}))", "jnp.where({T} > {F}, {T}, {F})", "({T} + {T})"),
    *("jnp.clip({T}, -{F}, {F})", "(jnp.asarray({F}) * {T})", "jax.jit(jnp.multiply)({F}, {T})"),
    "lax.scan(lambda y, _: (jnp.sin(y) * {F}, None), {T}, length=2)[0]",
    "lax.cond(h[0, 0] > {F}, lambda y: y * {F}, jnp.cos, {T})",
    *("reversed_gradient({F}, {T})", "({T}.astype(jnp.bfloat16) * {F}).dtype.itemsize * h"),
    *("jax.nn.leaky_relu({T}, {F})", "optax.huber_loss({T}, delta=0.1 + {F})"),
    "jax.grad(lambda y: jnp.sum(jnp.sin({F} * y)))({T})",
]
OPTIMIZERS = [
    *("optax.sgd({R}, momentum={F} / 2)", "optax.adam({R}, b2=near_one, eps=0.01)"),
    "optax.adamw({R}, b1={F} / 2, eps=0.01, weight_decay={F})",
    "optax.chain(optax.clip_by_global_norm(0.1 + {F}), optax.sgd({R}))",
    "optax.inject_hyperparams(optax.sgd)(learning_rate={R})",
    "optax.MultiSteps(optax.sgd({R}), 2)",
    "optax.chain(optax.stateless(lambda g, w: jax.tree.map(lambda x: {F} * x, g)), optax.sgd({R}))",
]
RATES = [
    *("0.1 * {F}", "0.1 * {F}", "optax.cosine_decay_schedule(0.1 * {F}, 4, alpha={F} / 2)"),
    "optax.warmup_cosine_decay_schedule(0.01, 0.01 + {F} / 9, 1 + int(2 * a), 5)",
    "lambda step: 0.1 * {F} / (1 + step)",
]
_SOURCE = """def loss(member, x, key, *, a, b, pair, near_one):
    h = jnp.tanh(x @ member["w"])
    return jnp.mean(({} - 0.5) ** 2)

def optimizer(a, b, pair, near_one):
    return {}"""


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def reversed_gradient(scale, x):
    return x


reversed_gradient.defvjp(lambda scale, x: (x, None), lambda scale, _, g: (-scale * g,))


def caught(fn, otherwise):
    try:
        return fn()
    except BaseException:
        return otherwise


def make(key, *, width):
    return {"w": np.sin(np.arange(3 * width, dtype=np.float32)).reshape(3, width)}


@dataclasses.dataclass
class SearchTrial:
    source: str
    configs: list

    @classmethod
    def of(cls, seed):
        random = Random(f"search {seed}")
        floats = ARITHMETIC + PLAIN_USES * random.choice([0, 1])

        def written(text, depth=2):
            for mark, forms, last in ("R", RATES, RATES), ("T", TERMS, "h"), ("F", floats, "ab"):
                while (slot := f"{{{mark}}}") in text:
                    inner = written(random.choice(forms if depth > 0 else last), depth - 1)
                    text = text.replace(slot, f"({inner})", 1)
            return text

        source = _SOURCE.format(written("{T}"), written(random.choice(OPTIMIZERS)))
        widths = random.choice([[2], [2], [2, 3, 4, 5]])
        configs = [
            {
                "width": widths[i % len(widths)],
                "a": random.choice([0.1, 0.5, 1.0, random.random()]),
                "b": random.choice([0.0, 0.25, random.random()]),
                "pair": (0.5, random.random()),
                "near_one": random.choice([0.999, 0.9999, 0.99999]),
            }
            for i in range(4)
        ]
        return cls(source.replace("{{", "{").replace("}}", "}"), configs)


def trained_alone(loss, optimizer, width, **entries):
    member, made = make(None, width=width), optimizer(**entries)

    @jax.jit
    def step(member, state):
        gradient = jax.grad(functools.partial(loss, **entries))(member, X, None)
        updates, state = made.update(gradient, state, member)
        return optax.apply_updates(member, updates), state

    state = made.init(member)
    for _ in range(EPOCHS):
        member, state = step(member, state)
    return member, loss(member, X, None, **entries)


def check_search(trial):
    """Holds each config to a loop of plain optax, and says whether any two shared a trace."""
    log = []
    names = {"jax": jax, "jnp": jnp, "lax": lax, "np": np, "math": math, "optax": optax}
    names |= {"logged": lambda x: log.append(x) or x, "caught": caught}
    exec(trial.source, names := names | {"reversed_gradient": reversed_gradient})
    functions = names["loss"], names["optimizer"]
    with poisoned():
        settings = {"epochs": EPOCHS, "validation": X.copy(), "progress": False}
        found = ab.search(make, *functions, X, trial.configs, **settings)
    seen = set(map(float, log))
    for index, config in enumerate(trial.configs):
        member, score = trained_alone(*functions, **config)
        if not np.isfinite(score):
            assert index in found.failed
            continue
        assert_close((found.run.members[index], found.scores[index]), (member, score), 1e-5)
    assert seen == set(map(float, log))
    return "same, shared" if found.run.plan.kinds < len(trial.configs) else "same, apart"
