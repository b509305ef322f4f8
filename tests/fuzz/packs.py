"""Random programs whose kinds differ in sizes, numbers and activations.

Every expression is a vector of `d` floats. A member has its own vector `x`, matrices `w` of
`(d, d)` and `u` of `(d, e)`, count `n` and `key`. All share the vector `s`, of three. The kind
decides `d`, `e`, the number `r` and the function `act`.
"""

import contextlib
import dataclasses
import re
from random import Random
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import abreast as ab
from abreast.programs._jax_versions import SCAN_DROPS_RULES
from abreast.programs.packs import _classes, _merging, _padding
from abreast.trees import is_inexact
from tests.fuzz import programs
from tests.fuzz.trials import TRANSFORMS, Trial, check

ACTIVATIONS = [
    *(jax.nn.relu, jax.nn.gelu, jnp.tanh, jax.nn.silu, jax.nn.softplus, jax.nn.elu, jnp.square),
    *(lambda x: x, lambda x: jnp.sqrt(jnp.abs(x)), lambda x: jax.nn.leaky_relu(x, 0.2)),
]
ELEMENTWISE = [
    *("act({V})", "act({V} + {V})", "({V} * r)", "({V} + act({V}))", "({V} * {V})", "({V} / d)"),
    *("jnp.where({V} > r, {V}, 0.0)", "({V} * s[0])", "({V} + s.sum())", "lax.stop_gradient({V})"),
    *(
        "jax.nn.leaky_relu({V}, r)",
        "jnp.clip({V}, -r, r)",
        "({V} * np.linspace(0, 1, d, dtype='f'))",
    ),
]
PRODUCTS = [
    *(
        "({M} @ {V})",
        "({V} @ {M})",
        "(u @ jnp.tanh({V} @ u))",
        "jnp.tanh(jnp.outer(s, {V}) @ w)[1]",
    ),
    *("jnp.einsum('i,ij,kj->k', {V}, u, u)", "attended({V}, u)", "channels({V}, u)"),
    "(jnp.tanh(u * {V}[:, None] + u[0]).mean(1))",
]
REDUCTIONS = [
    *(
        "({V} * {V}.sum())",
        "({V} + {V}.max())",
        "({V} - {V}.min())",
        "({V} + jnp.tanh({V}).prod())",
    ),
    *("jax.nn.softmax({V} / r)", "jax.nn.log_softmax({V})", "jax.nn.standardize({V}, epsilon=0.1)"),
    *("({V} + jax.nn.logsumexp({V}))", "({V} * jnp.linalg.norm({V}))", "jnp.cumsum({V})"),
    *("lax.cumsum({V}, reverse=True)", "({V} * jnp.any({V} > 1))", "({V} + jnp.all({V} < 1))"),
    *("({V} + jnp.argmin(x))", "jnp.sort(jnp.outer({V}, s))[:, 0]"),
]
MOVES = [
    *("{V}[::-1]", "jnp.roll({V}, 1)", "jnp.concatenate([{V}, u[0], s])[e + 1 : e + d + 1]"),
    *("gated({V}, {V}, {V})", "jnp.pad({V}, (e, 2), constant_values=s[0])[2 : d + 2]"),
    *("jnp.outer({V}, u[0]).reshape(e, d).mean(0)", "jnp.outer({V}, s).ravel()[::3]"),
    *("jnp.outer(s, {V}).reshape(d, 3)[:, 1]", "jnp.stack([{V}, {V}], 1).ravel()[d:]"),
    *("({V} + jnp.arange(d) / d)", "(jnp.tril({M}) @ {V})", "jnp.repeat({V}, 2)[1 : d + 1]"),
    "lax.pad({V}, s[1], [(-1, 2, 1)])[:d]",
]
INDEXING = [
    *(
        "{M}[{N}]",
        "{V}.at[{N}].set({V}[0])",
        "({V} * {V}[jnp.argmax(x)])",
        "{V}[jnp.arange(d) + n]",
    ),
    *("jnp.take({M}, jnp.array([n, 0, 5]), 0, mode='clip').sum(0)", "{V}[(jnp.arange(d) * n) % d]"),
    "{M}.at[jnp.array([n, 4])].get(mode='fill', fill_value=0.5).mean(0)",
    *("{V}.at[jnp.arange(e) + n].add(u[0])", "{V}.at[jnp.arange(e)].add(u[1], mode='clip')"),
    "jnp.take_along_axis({M}, (jnp.arange(d)[:, None] + n) % d, 1)[:, 0]",
    "lax.dynamic_slice_in_dim(jnp.concatenate([{V}, u[0]]), 2 * {N}, d)",
    "lax.dynamic_update_slice_in_dim({V}, {V}[1:], {N}, 0)",
]
DRAWS = [
    *("({V} + jax.random.normal({K}, (d,)))", "({V} + jax.random.uniform({K}, (e, d)).mean(0))"),
    "jnp.where(jax.random.bernoulli({K}, 1 - r, (2, d))[1], {V} / (1 - r), 0)",
    "({V} + jax.vmap(jax.random.normal)(jax.random.split({K}, d)))",
    "({V} + jax.vmap(jax.vmap(jax.random.uniform))(jax.random.split({K}, (e, d))).mean(0))",
    "jax.vmap(lambda i, v: v * jax.random.normal(jax.random.fold_in(key, i)))(np.arange(d), {V})",
    "({V} + lax.map(lambda k: jax.random.normal(k, (d,)), jax.random.split({K}, e)).sum(0))",
    "jax.vmap(jax.random.uniform)(lax.map(lambda i: jax.random.fold_in(key, i), np.arange(d)))",
    "({V} * jax.random.randint({K}, (d, e), 0, e)[:, -1])",
]
CONTROL = [
    "lax.cond({P}, lambda {A}: {I}, lambda {A}: {I}, {V})",
    "scanned(lambda {A}, {B}: jnp.tanh({I} + {B}), {V}, u.T, reverse={F})",
    "scanned(lambda {A}, {B}: jnp.tanh({I} * {B}), {V}, s, reverse={F})",
    *("jax.checkpoint(lambda {A}: {I})({V})", "jax.jit(lambda {A}: {I})({V})"),
    "jax.jit(lambda {A}: {I} * np.linspace(1, 2, d, dtype='f'))({V})",
    *("straight_through({V})", "centred_derivative({V})"),
]
WITHOUT_A_RULE = ["jnp.sort({V})", "lax.cummax({V})", "jax.random.permutation({K}, {V})"]
GROUPS = [ELEMENTWISE, PRODUCTS, REDUCTIONS, MOVES, INDEXING, DRAWS, CONTROL] * 3
GROUPS += [ELEMENTWISE, ELEMENTWISE, programs.SINGULAR, WITHOUT_A_RULE]
FEATURES = {
    "while": [
        "repeated({N} + e, lambda {A}: jnp.tanh({I}), {V})",
        "jax.vmap(lambda i, v: repeated(i, jnp.sin, v))(np.arange(d), {V})",
    ],
    "custom_vjp": [*programs.FEATURES["custom_vjp"], "sorted_backward({V})"],
}
CHOICES = {
    "M": ["w", "w.T"],
    "N": ["n", "n", "1"],
    "K": ["key", "jax.random.fold_in(key, d)"],
    "P": ["n > 1", "x[0] > r", "s[1] < 0.1", "jnp.asarray(d) > 3"],
    "F": ["False", "True"],
}
_SOURCE = """def member(d, e, r, act, x, w, u, n, key, s):
    def vector(x, w, u):
        h = {}
        return {} * jnp.cos(h + x)
    y = {}
    return {}"""
# As in a training step, the gradient may be taken inside the program.
_INNER_GRADIENT = "joined(*jax.grad(lambda *a: vector(*a) @ jnp.cos(x), (0, 1, 2))(x, w, u))"
_RESULTS = ["jnp.sin(jnp.outer(s, jnp.arange(d) + 1.0)) @ y", "y @ jnp.cos(jnp.arange(d) + 0.0)"]


@dataclasses.dataclass
class PackTrial(Trial):
    """Each of `kinds` is `(d, e, r, activation)`. `poison` goes into all padding."""

    poison: float = np.nan
    room: int = 0

    @classmethod
    def of(cls, seed):
        random = Random(f"pack {seed}")
        transform = random.choice([*TRANSFORMS, "value", "value", "grad", "grad"])
        is_inner = transform == "value" and random.random() < 0.6
        allowed = {*TRANSFORMS[transform][1]} & {*FEATURES} - {"while" if is_inner else None}
        features = [FEATURES[name] for name in sorted(allowed) if random.random() < 0.4]
        writer = programs.Writer(random, GROUPS + features * 3, CHOICES)
        vectors = [writer.vector(names, random.randint(1, 3)) for names in (["x"], ["x", "h"])]
        call = _INNER_GRADIENT if is_inner else "vector(x, w, u)"
        source = _SOURCE.format(*vectors, call, random.choice(_RESULTS))
        activations = random.sample(range(len(ACTIVATIONS)), random.choice([1, 2, 3]))
        if (
            SCAN_DROPS_RULES and transform == "jvp of grad" and "scanned" in source
        ):  # as for `Trial`
            activations = [number or 2 for number in activations]
            source = re.sub("straight_through|centred_derivative", "jnp.tanh", source)
        if seed % 4 == 2:  # rules that differ between kinds, on a value that does not
            source = source.replace("jnp.cos(h + x)", "jnp.cos(h + x + with_slope(r)(s)[0])")
        widths = random.choice([range(2, 8), range(2, 8), [4]])
        kinds = [
            (random.choice(widths), random.randint(2, 5), random.choice([0.1, 0.25, 0.5]), number)
            for number in random.choices(activations, k=random.randint(2, 3))
        ]
        kinds = random.sample(kinds + random.sample(kinds, 1), len(kinds) + 1)
        options = random.choice([{}, {}, {"chunk": 1}, {"chunk": 2}, {"strategy": "scan"}])
        return cls(
            *(seed, source, kinds, transform, random.random() < 0.7, False),
            *(random.choice([0, 0, -1, "sum", "mean"]), options, random.choice([1] * 7 + [2])),
            *(
                random.choice(["real", "steps"]),
                random.choice([np.nan, np.inf]),
                random.randint(0, 2),
            ),
        )

    def inputs(self, special):
        rng = np.random.default_rng(self.seed)

        def floats(*shape):
            values = rng.standard_normal(shape)
            if special:
                values = np.where(rng.random(shape) < 0.1, rng.choice(special), values)
            return values.astype(np.float32)

        own = [(floats(d), floats(d, d), floats(d, e)) for d, e, _, _ in self.kinds]
        counts = rng.integers(0, 6, len(own), np.int32)
        keys = jax.random.split(jax.random.key(self.seed), len(own))
        return jax.device_put(((own, floats(3)), (counts, keys)))

    def mapped(self, member, counter, floats, others):
        def call(name, own, *others):
            return member(self.kinds[int(name)], *own, *others, floats[1])

        names = [str(self.kinds.index(kind)) for kind in self.kinds]
        return ab.map(call, names, floats[0], *others, **self.map_options())

    def looped(self, member, counter, floats, others):
        rows = zip(self.kinds, floats[0], *others, strict=True)
        return self.joined([member(kind, *own, *rest, floats[1]) for kind, own, *rest in rows])

    def member(self):
        member = programs.as_function(self.source)
        return lambda kind, *arrays: member(*kind[:3], ACTIVATIONS[kind[3]], *arrays)


def check_pack(trial):
    """As `check`, and says whether any two kinds shared a program."""
    with poisoned(trial.poison, trial.room):
        outcome = check(trial)
        (plan,) = ab.explain(trial.mapped, trial.member(), None, *trial.inputs([]))
    return f"{outcome}, {'packed' if plan.programs < plan.kinds else 'apart'}"


@contextlib.contextmanager
def poisoned(poison=np.nan, room=1):
    """Packs whatever can be, with `room` to spare, and spoils all padding and its cotangents."""
    take = _merging._Merger._take

    def filler(dtype):
        return np.array(poison if jnp.issubdtype(dtype, np.inexact) else 113).astype(dtype)

    def spoiled(merger, steps):
        results = list(take(merger, steps))
        for i, array in enumerate(results):
            sizes = _padding.sizes_of([step.eqn.outvars[i] for step in steps])
            if is_inexact(array) and (mask := merger._padding.mask(array.shape, sizes)) is not None:
                results[i] = array * jnp.where(mask, 1, poison).astype(array.dtype)
        return results

    with (
        mock.patch.object(_padding, "filler", filler),
        mock.patch.object(_merging._Merger, "_take", spoiled),
        mock.patch.object(_classes, "_COMPILE_SECONDS", 1e9),
        mock.patch.object(_classes, "_rung", lambda size, rungs: size + room),
    ):
        yield
