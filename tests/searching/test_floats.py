"""Configs that differ only in floats share their traces, and still end where each would alone."""

import collections
import functools
import math

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import abreast as ab
from abreast import nn
from tests.fuzz.searches import SearchTrial, X, check_search, make

CONFIGS = [
    {"width": 2, "a": a, "b": b, "pair": (0.5, b), "near_one": near_one}
    for a, b, near_one in [
        (0.1, 0.3, 0.999),
        (0.5, 0.0, 0.9999),
        (0.2, 0.7, 0.99999),
        (1.0, 1.0, 0.9),
    ]
]
SGD = "optax.sgd(0.1)"


def trial(term, optimizer=SGD):
    source = f"""def loss(member, x, key, *, a, b, pair, near_one):
    h = jnp.tanh(x @ member["w"])
    return jnp.mean(({term} - 0.5) ** 2)

def optimizer(a, b, pair, near_one):
    return {optimizer}"""
    return SearchTrial(source, CONFIGS)


def search(loss, optimizer, configs, make=functools.partial(make, width=2), **options):
    options = {"epochs": 2, "validation": X.copy(), "progress": False} | options
    return ab.search(make, loss, optimizer, X, configs, **options)


def penalized(member, x, key, *, penalty=0.0):
    return jnp.mean((x @ member["w"] - 1) ** 2) + penalty * jnp.sum(member["w"] ** 2)


@pytest.mark.parametrize(
    ("term", "optimizer"),
    [
        ("h * (1 - near_one) * 1e4 + jnp.asarray(pair[1]) * jnp.clip(h, -a, a)", SGD),
        ("h * (a if isinstance(b, float) and b == 0 else 0.3)", SGD),
        ("lax.scan(lambda y, _: (y * a, None), h, length=2)[0]", "optax.adam(a, b2=near_one)"),
        ("h", "optax.adamw(optax.cosine_decay_schedule(math.sqrt(logged(a)), 3), weight_decay=b)"),
        ("h", "optax.MultiSteps(optax.sgd({0.1: 0.3}.get(a, b)), 2)"),
    ],
)
def test_what_shares_a_trace(term, optimizer):
    assert check_search(trial(term, optimizer)) == "same, shared"


@pytest.mark.parametrize(
    "term",
    [
        "h * {0.1: 1, 0.5: 2}.get(a, 3)",
        "h * logged(a)",
        "h * logged(2 * a)",
        "h * caught(lambda: np.sqrt(a), 1)",
        "h * (a if type(a) is float else 1)",
        "h * (1 - jax.tree.leaves([near_one])[0]) * 1e4",
        "h * (2 if type(a) is float and a == 0.5 else 1)",
        "h * jnp.int32(1.45 * a * 100) / 100",  # 28.999999999999996 for 0.2, but 29 in 32 bits
        "reversed_gradient(a, h)",
    ],
)
def test_what_needs_each_configs_own_value_gets_it(term):
    assert check_search(trial(term)) == "same, apart"


def test_a_log_holds_plain_floats_and_a_print_shows_them(capsys):
    log, values = [], [0.1, 0.2, 0.3]

    def logging(member, x, key, *, penalty):
        log.append(penalty)
        return penalized(member, x, key, penalty=penalty)

    def printing(member, x, key, *, penalty):
        print(f"{penalty:.2f}")
        return penalized(member, x, key, penalty=penalty)

    for loss in logging, printing:
        search(loss, optax.sgd(0.1), [{"penalty": value} for value in values])
    assert set(map(type, log)) == {float} and set(log) == set(values)
    assert set(capsys.readouterr().out.split()) == {"0.10", "0.20", "0.30"}


def test_an_error_names_the_config_that_has_it():
    def loss(member, x, key, *, penalty):
        return penalized(member, x, key, penalty=1 / (penalty - 0.2))

    with pytest.raises(ZeroDivisionError, match="for config 1"):
        search(loss, optax.sgd(0.1), [{"penalty": value} for value in (0.1, 0.2, 0.3)])


LINEN, HAIKU = linen.Dense(2), hk.transform(lambda x: hk.Linear(2)(x))
FRAMEWORKS = {
    "abreast": (lambda key: nn.Dense(2).init(X, key), lambda member, x: member(x)),
    "nnx": (lambda key: nnx.Linear(3, 2, rngs=nnx.Rngs(key)), lambda member, x: member(x)),
    "linen": (lambda key: LINEN.init(key, X), LINEN.apply),
    "equinox": (lambda key: eqx.nn.Linear(3, 2, key=key), lambda member, x: jax.vmap(member)(x)),
    "haiku": (lambda key: HAIKU.init(key, X), lambda member, x: HAIKU.apply(member, None, x)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FRAMEWORKS)
def test_more_floats_cost_no_more_traces(name):
    (make, apply), calls = FRAMEWORKS[name], collections.Counter()

    def traced(count):
        def loss(member, x, key, *, target):
            calls[count] += 1
            return jnp.mean((apply(member, x) - target) ** 2)

        values = np.linspace(0.1, 0.9, count)
        configs = [{"learning_rate": x / 9, "weight_decay": x, "target": x} for x in values]
        return search(loss, optax.adamw, configs, make)

    few, many = traced(3), traced(9)
    assert calls[3] == calls[9] and many.run.plan.kinds == 1 and many.run.hyper == {}
    np.testing.assert_allclose(few.scores, many.scores[::4], 1e-5)


def test_a_callback_sees_no_hyper_and_cannot_give_a_member_another_configs_floats():
    def callback(epoch):
        assert epoch.hyper == {}
        epoch.replace(0, source=1)
        epoch.replace(0, source=2)

    configs = [{"learning_rate": rate} for rate in (0.1, 0.2)]
    with pytest.raises(ValueError, match=r"Replace member 0 by .* of its own kind"):
        search(penalized, optax.sgd, configs, seeds=2, callback=callback)


@pytest.mark.slow
def test_a_save_has_the_files_of_one_kind_and_knows_each_configs_floats(tmp_path):
    def saved(folder, count, optimizer=optax.adam, **options):
        configs = [{"learning_rate": x, "penalty": x} for x in np.geomspace(0.01, 0.1, count)]
        return search(penalized, optimizer, configs, checkpoint=tmp_path / folder, **options)

    whole, _ = saved("whole", 12, epochs=3), saved("few", 2, epochs=3)
    assert len({len(list((tmp_path / name).rglob("*"))) for name in ("whole", "few")}) == 1
    saved("parts", 12, epochs=1)
    np.testing.assert_array_equal(saved("parts", 12, epochs=3).scores, whole.scores)
    for edit in math.sqrt, lambda rate: 0.05 if 0.02 < rate < 0.025 else rate:
        with pytest.raises(ValueError, match="These differ: `optimizer`"):
            saved("parts", 12, lambda learning_rate, f=edit: optax.adam(f(learning_rate)), epochs=3)


@pytest.mark.slow
def test_a_save_in_which_each_config_is_a_group_resumes(tmp_path, monkeypatch):
    configs = [{"learning_rate": x, "penalty": x} for x in (0.1, 0.2, 0.3)]
    run = functools.partial(search, penalized, optax.adam, configs)
    with monkeypatch.context() as patch:
        patch.setattr("abreast.searching.configs._variants._form", id)
        assert run(epochs=1, checkpoint=tmp_path).run.plan.kinds == 3
    epochs = []
    resumed = run(epochs=3, checkpoint=tmp_path, callback=lambda e: epochs.append(e.number))
    assert epochs == [1, 2]
    np.testing.assert_allclose(resumed.scores, run(epochs=3).scores, 1e-5)
