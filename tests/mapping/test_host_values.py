"""Draws from NumPy and Python, and 64-bit integers: the loop's results, or a refusal."""

import functools
import random
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import abreast as ab
from abreast import nn
from tests.helpers import assert_close, devices, keys, loop

XS = np.arange(3, dtype=np.float32)
GENERATOR = np.random.default_rng(0)


class Noise:
    def __init__(self):
        self.source = {"legacy": np.random.RandomState(0)}

    def __call__(self):
        return self.source["legacy"].randn()


def seeded_draws():
    """Functions of no argument, each of which has just been seeded."""
    np.random.seed(0)
    random.seed(0)
    GENERATOR.bit_generator.state = np.random.PCG64(0).state
    return {
        "numpy": lambda: np.random.randn(),
        "python": lambda: random.random(),
        "global": lambda: GENERATOR.normal(),
        "method": np.random.default_rng(0).normal,
        "partial": functools.partial(random.Random(0).gauss, 0, 1),
        "attribute": Noise(),
    }


MAPS = {
    "map": lambda fn, xs: ab.map(fn, xs),
    "list": lambda fn, xs: ab.map(fn, list(xs)),
    "vmap": lambda fn, xs: ab.vmap(lambda d: fn(d["x"]))({"x": xs}),
    "call": lambda fn, xs: ab.Members(jax.tree_util.Partial(fn, x) for x in xs)(),
    "route": lambda fn, xs: ab.route([fn], np.zeros(len(xs), int), xs),
    "heads": lambda fn, xs: ab.chunked_multihead_map(fn, False, True, False, True)(xs),
}


@pytest.mark.parametrize("name", seeded_draws())
def test_create_makes_the_draws_of_a_loop(name):
    def maker():
        draw = seeded_draws()[name]
        return lambda key: {"w": np.float32([draw(), draw()]), "v": jax.random.normal(key) + draw()}

    expected = list(map(maker(), keys(3)))
    assert_close(list(ab.Members.create(maker(), keys(3))), expected)


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_create_keeps_drawn_sizes_shared_arrays_and_a_mesh(impl):
    def maker():
        sizes = random.Random(1)
        return lambda key: {"w": jax.random.normal(key, (sizes.randint(2, 3),)), "body": XS}

    given = jax.random.split(jax.random.key(0, impl=impl), 4)
    mesh = jax.sharding.Mesh(devices(2), ("members",))
    members = ab.Members.create(maker(), given, lambda path: "body" in path, mesh=mesh)
    assert_close(list(members), list(map(maker(), given)))


def test_a_generator_made_in_make_differs_only_if_it_has_no_seed():
    def make(key):
        return {
            "body": jnp.asarray(np.random.default_rng(0).random(2)),
            "w": jax.random.normal(key),
        }

    create = jax.jit(lambda keys: ab.Members.create(make, keys, lambda path: "body" in path))
    assert_close(list(create(keys(2))), list(map(make, keys(2))))
    one, other = ab.Members.create(lambda key: np.random.default_rng().random(4), keys(2))
    assert (one != other).any()


@pytest.mark.parametrize("name", [*seeded_draws(), "unseeded", "coin"])
def test_a_draw_that_all_members_would_share_is_refused(name):
    draw = {
        **seeded_draws(),
        "unseeded": lambda: np.random.default_rng().normal(),
        "coin": lambda: random.random() < 1e-3,
    }[name]
    with pytest.raises(ValueError, match=r"draws from .* jax\.random"):
        ab.map(lambda x: x + draw(), XS)


@pytest.mark.parametrize("name", MAPS)
def test_every_map_refuses_such_a_draw_but_takes_a_seeded_one(name):
    def seeded(x):
        return x + np.random.default_rng(1).normal()

    with pytest.raises(ValueError, match="draws from a `Generator`"):
        MAPS[name](lambda x: x + GENERATOR.normal(), XS)
    assert_close(MAPS[name](seeded, XS), loop(seeded, XS))


def test_a_generator_in_an_argument_or_a_layer_is_seen():
    with pytest.raises(ValueError, match="draws from"):
        ab.vmap(lambda x, rng: x + rng.normal(), (0, None))(XS, np.random.default_rng(0))
    layer = nn.Serial(nn.Dense(2), nn.Fn("Noise", lambda x: x + GENERATOR.normal()))
    with pytest.raises(ValueError, match="draws from"):
        ab.Members(layer.init(XS, seed) for seed in range(2))(XS)


def test_draws_that_a_loop_would_repeat_too_are_taken():
    def reseeded(x):
        random.seed(3)
        return x + random.random()

    once = functools.cache(GENERATOR.normal)
    for fn in reseeded, lambda x: x + once(), jax.jit(lambda x: x + GENERATOR.normal()):
        assert_close(ab.map(fn, jnp.array(XS)), loop(fn, jnp.array(XS)))


def test_members_that_are_each_traced_get_the_loops_draws():
    draw = random.Random(0).random
    found = ab.map(lambda name: len(name) + draw(), ["a", "bb"])
    again = random.Random(0).random
    assert_close(found, np.array([1 + again(), 2 + again()]))


def test_another_threads_draws_are_not_the_functions():
    stop, drew = threading.Event(), threading.Event()

    def load():
        while not stop.wait(1e-4):
            random.random()
            drew.set()

    def member(x):
        for _ in range(2):  # the second wait is for a draw that was made after the call began
            drew.clear()
            drew.wait()
        return 2 * x

    thread = threading.Thread(target=load)
    thread.start()
    try:
        assert_close(ab.map(member, XS), 2 * XS)
        with pytest.raises(ValueError, match="draws from"):
            ab.map(lambda x: member(x) + random.random(), XS)
    finally:
        stop.set()
        thread.join()


WAYS_IN = {
    **{name: functools.partial(run, lambda t: t + 0) for name, run in MAPS.items()},
    "numbers": lambda ts: ab.map(lambda t: t + 0, ts.tolist()),
    "unmapped": lambda ts: ab.vmap(lambda x, ts: x + ts, (0, None))(np.zeros(1, int), ts)[0],
    "scalar": lambda ts: ab.vmap(lambda x, t: x + t, (0, None))(ts * 0, ts[-1]) * np.arange(2),
    "argument": lambda ts: ab.Members([jnp.asarray])(ts)[0],
    "model": lambda ts: ab.Members([nn.Serial().init(ts * 0, 0)])(ts)[0],
    "result": lambda ts: ab.map(lambda name: ts[int(name)], ["0", "1"]),
    "stack": lambda ts: ab.stack({"t": t} for t in ts)["t"],
    "from_stacked": lambda ts: jax.tree.leaves(ab.Members.from_stacked({"t": ts}))[0],
    "shared": lambda ts: ab.Members([{"t": ts}] * 2, shared=lambda path: True)[0]["t"],
    "create": lambda ts: ab.Members.create(lambda key: ts, keys(2))[1],
}


@pytest.mark.parametrize("name", WAYS_IN)
def test_integers_arrive_whole_or_are_refused(name):
    assert WAYS_IN[name](np.array([0, 2**31 - 1])).tolist() == [0, 2**31 - 1]
    with pytest.raises(ValueError, match="holds 1700000000000"):
        WAYS_IN[name](np.array([0, 1_700_000_000_000]))


@given(st.integers(-(2**33), 2**33) | st.sampled_from([-(2**31) - 1, -(2**31), 2**31]))
def test_an_integer_is_refused_exactly_if_it_would_wrap(number):
    for value in number, np.int64(number):
        if -(2**31) <= number < 2**31:
            assert ab.stack([value]).tolist() == [number]
        else:
            with pytest.raises(ValueError, match="Member 0"):
                ab.stack([value])


def test_large_integers_may_stay_in_numpy_or_use_64_bits():
    stamps = 1_700_000_000_000 + np.arange(3)
    found = ab.vmap(lambda x, ts: x + (ts - ts[0]), (0, None))(XS, stamps)
    assert_close(found, XS[:, None] + np.arange(3))
    with jax.enable_x64():
        assert ab.map(lambda t: t + 1, stamps).tolist() == (stamps + 1).tolist()
