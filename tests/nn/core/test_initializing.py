"""Arrays drawn with no program for their shape are those that the compiled initializer gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import initializers

import abreast as ab
from abreast import nn
from tests.hardware import only_on_a_cpu
from tests.helpers import assert_close, keys, loop

X = np.ones((1, 5), np.float32)
INITIALIZERS = {
    "lecun_normal": initializers.lecun_normal(),
    "glorot_uniform": initializers.glorot_uniform(),
    "normal": initializers.normal(0.3),
    "shifted": lambda key, shape, dtype: 2 * jax.random.uniform(key, shape, dtype) - 1,
    "squared": lambda key, shape, dtype: (x := 2 * jax.random.uniform(key, shape, dtype)) * x,
    # None of these treats each element alike.
    "one_number": lambda key, shape, dtype: jax.random.normal(key) + jnp.zeros(shape, dtype),
    "transposed": lambda key, shape, dtype: jax.random.normal(key, shape[::-1], dtype).T,
    "by_column": lambda key, shape, dtype: jax.random.normal(key, shape) * np.arange(shape[1]),
    "half": lambda key, shape, dtype: jax.random.uniform(key, shape, jnp.bfloat16),
    "partitionable": jax.threefry_partitionable(True)(initializers.uniform()),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", INITIALIZERS)
def test_eager_weights_equal_jitted_ones(name):
    net = nn.Ensemble(nn.Dense(3, kernel_init=INITIALIZERS[name]), 2)

    def weights(key):
        return net.init(X, key).weights

    expected = loop(jax.jit(weights), keys(2))
    assert_close(loop(weights, keys(2)), expected, 2e-7)
    assert_close(jax.vmap(weights)(keys(2)), expected, 2e-7)


def test_keys_batch_along_any_axes_and_fill_several_blocks():
    net = nn.Serial(nn.Dense(99), nn.Dense(99), nn.Dense(99))

    def weights(key):
        return net.init(X, key).weights

    mapped, grid = jax.vmap(jax.vmap(weights), 1), keys(6).reshape(2, 3)
    assert_close(mapped(grid), jax.jit(mapped)(grid), 2e-7)


def test_an_initializer_may_close_over_a_members_value():
    def weights(key, scale):
        return nn.Dense(3, kernel_init=initializers.normal(scale)).init(X, key).weights

    scales = jnp.arange(1.0, 4.0)
    assert_close(jax.vmap(weights)(keys(3), scales), loop(jax.jit(weights), keys(3), scales))


def test_weights_follow_their_key_to_its_device():
    device = jax.devices()[-1]
    weights = nn.Dense(3).init(X, jax.device_put(keys(1)[0], device)).weights
    assert weights["w"].devices() == {device}


@only_on_a_cpu("an accelerator compiles to stack")
def test_new_shapes_compile_nothing(caplog):
    def create(width):
        net = nn.Serial(nn.Dense(width), nn.Dense(width + 1))
        return ab.Members.create(lambda key: net.init(X, key), some_keys)

    some_keys = keys(3)
    create(2)
    with jax.log_compiles(True):
        create(41)
    assert "Compiling" not in caplog.text


def test_a_mesh_changes_no_weight_drawn_from_an_rbg_key():
    key, mesh = jax.random.key(3, impl="rbg"), jax.sharding.Mesh(jax.devices()[:1], "members")
    spread, plain = (nn.Ensemble(nn.Dense(2), 3, mesh=each) for each in (mesh, None))
    x = np.ones((1, 4), np.float32)
    np.testing.assert_array_equal(*jax.tree.leaves([n.init(x, key) for n in (spread, plain)])[1::2])
