"""`strategy="tune"`. No test depends on which candidate wins a real race."""

import json

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

import abreast as ab
from tests.hardware import GPU, pretending
from tests.helpers import assert_close, compilations, devices, keys, loop, normal, scratch
from tests.training import problems

XS = normal(0, 8, 16, 16) / 4


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ABREAST_CACHE_DIR", str(tmp_path))
    ab.clear_caches()
    with pretending(**GPU):  # where no candidate is thought hopeless
        yield tmp_path / "tuned"


def member(x):
    return jnp.tanh(x @ x).sum()


def plan_of(fn=member, *args, **options):
    ab.clear_caches()  # as in a new process
    return ab.explain(ab.vmap(fn, strategy="tune", **options), *(args or [XS]))[-1]


def test_the_fastest_wins_and_explain_shows_the_race():
    plan = plan_of()
    labels = [candidate.label for candidate in plan.candidates]
    assert {"one step", "steps of 1"} <= set(labels) and len(labels) <= 6
    assert all(c.predicted > 0 and c.measured > 0 for c in plan.candidates)
    seconds = {candidate.label: candidate.measured for candidate in plan.candidates}
    assert seconds[plan.reason.removeprefix("timed fastest: ")] <= 1.02 * min(seconds.values())
    assert all(word in str(plan) for word in ("predicted", "measured", " ms", *labels))


def test_the_forms_that_users_write_are_timed_whatever_is_predicted():
    with pretending(backend="cpu"):  # whose steps are now thought very slow
        assert "steps of 1" in [candidate.label for candidate in plan_of().candidates]


def test_the_winner_is_remembered_by_program_and_device(folder):
    plan_of()
    (file,) = folder.iterdir()
    file.write_text(json.dumps(json.loads(file.read_text()) | {"steps of 1": 1e-9}))
    with compilations() as seen:
        assert plan_of(lambda x: jnp.tanh(x @ x).sum()).reason == "timed fastest: steps of 1"
    assert not seen
    plan_of(lambda x: jnp.sin(x @ x).sum())
    with pretending(kind="another card"):
        plan_of()
    assert len(list(folder.iterdir())) == 3


@pytest.mark.slow
def test_a_damaged_file_is_measured_again(folder):
    plan_of(member, XS[:2])
    (file,) = folder.iterdir()
    for damage in b"", b'{"one st', b"\xff\x00", b"[1]", b'{"one step": NaN}', b'{"two": 1.0}':
        file.write_bytes(damage)
        assert plan_of(member, XS[:2]).reason.startswith("timed fastest")
        assert "one step" in json.loads(file.read_text())


def test_a_cache_that_cannot_be_written_costs_only_time(folder):
    folder.write_text("a file is in the way")
    assert_close(ab.map(member, XS, strategy="tune"), loop(member, XS))


@pytest.mark.slow
def test_under_jit_and_grad_with_keys_integers_and_kinds():
    nets, ids = [{"w": normal(i, 3, 2 + i % 2)} for i in range(8)], jnp.arange(8) % 3

    def gradient(mapper):
        def noisy(net, key, i):
            return jnp.log(net["w"][i] ** 2).sum() * jax.random.normal(key)

        return jax.jit(jax.grad(lambda nets: mapper(noisy, nets, keys(8), ids).sum()))

    ours = gradient(lambda *args: ab.map(*args, strategy="tune", pack=False))
    with jax.debug_nans():
        assert_close(ours(nets), gradient(loop)(nets), 1e-4)
    assert ab.explain(ours, nets)[0].reason.startswith("timed fastest")


def until_one(x):
    return lax.while_loop(lambda x: x != 1, lambda x: x / 2, x)


def test_what_has_effects_or_might_not_end_is_never_tried(folder):
    calls = []

    def noted(x):
        jax.debug.callback(calls.append, x)
        return x

    def called_back(x):
        return jax.pure_callback(lambda x: calls.append(x) or x, x, x, vmap_method="sequential")

    xs = 2.0 ** jnp.arange(8)
    for fn, cause in (
        (noted, "effects"),
        (called_back, "callbacks"),
        (until_one, "unknown length"),
    ):
        plan = plan_of(fn, xs)
        assert "not timed, since" in plan.reason and cause in plan.reason and not plan.candidates
    assert "random_gamma" in plan_of(jax.random.gamma, keys(8), xs).reason
    assert not calls and not folder.exists()
    assert ab.map(until_one, xs, strategy="tune").tolist() == [1] * 8


def test_nor_is_a_gradient_whose_rule_might_not_end():
    same = jax.custom_vjp(lambda x: x)
    same.defvjp(lambda x: (x, x), lambda x, g: (g * until_one(x),))
    gradient = jax.grad(lambda xs: ab.map(same, xs, strategy="tune").sum())
    assert "unknown length" in ab.explain(gradient, jnp.ones(8))[0].reason


def test_nor_one_whose_rule_has_an_effect_that_is_hard_to_see():
    calls, picky = [], jax.custom_jvp(lambda x, scale: x * scale)

    def rule(primals, tangents):
        assert isinstance(tangents[1], jax.custom_derivatives.SymbolicZero)
        jax.debug.callback(calls.append, primals[0])
        return picky(*primals), tangents[0] * primals[1]

    def solve_tangent(linear, y):
        jax.debug.callback(calls.append, 0)
        return y / linear(1.0)

    def root(a):
        return lax.custom_root(lambda x: x - a, a, lambda f, x: x, solve_tangent)

    picky.defjvp(rule, symbolic_zeros=True)
    for fn in (root, lambda x: picky(x, 2.0)):
        gradient = jax.grad(lambda xs, fn=fn: ab.map(fn, xs, strategy="tune").sum())
        assert not ab.explain(gradient, jnp.ones(8))[0].candidates
    assert not calls


def test_only_a_lack_of_memory_is_forgiven(monkeypatch, folder):
    def fail(*args):
        raise jax.errors.JaxRuntimeError(message)

    monkeypatch.setattr("abreast.mapping.plan._tuning._race", fail)
    message = "RESOURCE_EXHAUSTED: Out of memory"
    assert "no room" in plan_of(member, XS[:2]).reason and not folder.exists()
    message = "INTERNAL: a kernel failed"
    with pytest.raises(jax.errors.JaxRuntimeError, match="a kernel failed"):
        plan_of(member, XS[:2])


@pytest.mark.slow
def test_members_on_a_mesh_are_tuned():
    mesh = jax.sharding.Mesh(devices(2), "members")
    assert plan_of(mesh=mesh).reason.startswith("timed fastest")
    assert_close(ab.map(member, XS, strategy="tune", mesh=mesh), loop(member, XS))


@pytest.mark.slow
def test_a_chunk_or_a_budget_still_holds():
    assert max(int(c.label.split()[2].strip(",")) for c in plan_of(chunk=4).candidates) == 4
    wide = ab.vmap(lambda x: jnp.sin(jnp.outer(x, x)) @ x, strategy="tune", memory="1MiB")
    assert scratch(jax.grad(lambda xs: wide(xs).sum()), normal(0, 64, 128)) <= 2**20


@pytest.mark.slow
def test_a_fit_is_tuned_and_ends_where_it_would_have():
    nets = [problems.network(seed) for seed in range(4)]
    tuned, plain = (
        problems.fit(nets, problems.loss, optax.sgd(0.1), problems.DATA, epochs=2, strategy=how)
        for how in ("tune", "vmap")
    )
    assert tuned.plan.reason.startswith("timed fastest") and tuned.plan.candidates
    assert_close(tuned.members, plain.members)
