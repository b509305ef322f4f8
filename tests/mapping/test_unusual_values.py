"""Values that `jax.vmap` takes, beyond plain arrays of known size."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from jax.experimental import sparse
from jax.interpreters import batching

import abreast as ab
from abreast import nn
from tests.helpers import assert_close, devices, keys, normal

OPTIONS = [{}, {"chunk": 2}, {"strategy": "loop"}]


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("axis", [0, 1])
def test_each_member_reads_and_writes_its_row_of_a_ref(options, axis):
    def member(row, x):
        row[...] *= x
        return row[...].sum()

    start, xs = normal(0, 3, 3), jnp.arange(3.0)
    table = jax.new_ref(start)
    sums = ab.vmap(member, (axis, 0), **options)(table, xs)
    expected = start * jnp.expand_dims(xs, 1 - axis)
    assert_close((table[...], sums), (expected, expected.sum(1 - axis)))


def test_a_shared_ref_may_be_committed_to_a_device():
    total = jax.new_ref(jax.device_put(0.0, jax.devices()[0]))
    ab.map(lambda x: jax.ref.addupdate(total, ..., x), jnp.arange(4.0))
    assert total[...] == 6


def test_a_ref_that_is_both_mapped_and_shared_is_refused():
    table = jax.new_ref(jnp.ones(3))
    with pytest.raises(ValueError, match="Pass it once"):
        ab.vmap(lambda row: row[...] + table[...].sum())(table)


@pytest.mark.parametrize("options", OPTIONS)
def test_sparse_matrices_are_sliced_and_stacked_by_their_rule(options):
    dense = jnp.stack([jnp.eye(4) * scale for scale in (4.0, 8.0, 12.0)])
    stack = sparse.BCOO.fromdense(dense, n_batch=1)
    means, doubled = ab.vmap(lambda m: (m.data.sum() / m.size, m * 2), **options)(stack)
    assert_close((means, doubled.todense()), (jnp.array([1, 2, 3]), 2 * dense))


def test_a_type_that_only_its_vmap_rule_can_open_is_refused():
    class Box:
        pass

    batching.register_vmappable(Box, int, int, None, None, None)
    try:
        with pytest.raises(TypeError, match=r"args\[0\] is a Box"):
            ab.vmap(lambda box, x: x)(Box(), jnp.zeros(3))
    finally:
        batching.unregister_vmappable(Box)


@pytest.mark.parametrize("options", OPTIONS)
def test_a_mean_of_integers_does_not_overflow(options):
    assert ab.map(lambda x: x, jnp.full(4, 2**30), out_axes="mean", **options) == 2**30


@pytest.mark.parametrize("options", [*OPTIONS, {"strategy": "scan"}])
@pytest.mark.parametrize("spec", [jax.P(None, "d"), jax.P("d")])
def test_an_explicitly_sharded_input_keeps_its_sharding(spec, options):
    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Explicit,), devices=devices(2))
    host = np.asarray(normal(0, 6, 2, 4))
    with jax.set_mesh(mesh):
        x = jax.device_put(host, spec)
        y = ab.vmap(jnp.sin, **options)(x)
        assert jax.typeof(y) == jax.typeof(x)
    assert_close(y, np.sin(host))


def check_export(fn, *shape):
    (batch,) = export.symbolic_shape("batch")
    exported = export.export(jax.jit(fn))(jax.ShapeDtypeStruct((batch, *shape), jnp.float32))
    for size in (1, 5):
        x = normal(size, size, *shape)
        assert_close(exported.call(x), jax.jit(fn)(x))


@pytest.mark.parametrize("options", [{}, {"chunk": 2}, {"memory": "1MiB"}, {"out_axes": "mean"}])
def test_a_map_exports_with_a_symbolic_batch_or_number_of_members(options):
    weights = normal(0, 3, 4, 4)
    check_export(lambda x: ab.map(lambda w: jnp.tanh(x @ w), weights, **options), 4)
    check_export(ab.vmap(lambda x: jnp.tanh(x @ weights[0]), **options), 4)


@pytest.mark.parametrize(
    "layer",
    [
        nn.Ensemble([nn.Dense(2), nn.Relu()], 3),
        nn.Conv(2, (3,)),
        nn.Attention(2, 2),
        nn.Attention(2, 2, memory="1MiB"),
        nn.Experts(nn.Dense(2), 3, top_k=2),
    ],
    ids=repr,
)
def test_a_layer_exports_with_a_symbolic_batch(layer):
    check_export(layer.init(normal(0, 2, 6, 4)), 6, 4)


def test_members_export_with_a_symbolic_batch():
    members = ab.Members.create(lambda key: nn.Dense(2).init(normal(0, 2, 4), key), keys(3))
    check_export(members, 4)


@pytest.mark.parametrize("split", [ab.unstack, ab.Members.from_stacked])
def test_a_symbolic_number_of_members_cannot_be_split(split):
    with pytest.raises(ValueError, match=r"`tree` has a symbolic number of members \(batch\)"):
        check_export(lambda x: split({"w": x})[0], 4)
