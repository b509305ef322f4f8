import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.extend.backend import get_backend
from jax.sharding import AxisType, Mesh

import abreast as ab
from abreast import nn
from tests.helpers import assert_close, keys, normal
from tests.training.problems import DATA, fit, network, noisy_loss

pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="needs 4 devices")


def mesh(*shape, kind=AxisType.Auto):
    devices = np.array(jax.devices()[: np.prod(shape)]).reshape(shape)
    return Mesh(devices, ("members", "examples")[: len(shape)], (kind,) * len(shape))


PAIR, EXPLICIT, GRID = ((2,), AxisType.Auto), ((4,), AxisType.Explicit), ((2, 2), AxisType.Auto)
MESHES = pytest.mark.parametrize(("shape", "kind"), [PAIR, EXPLICIT, GRID])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "kind", "items", "how"),
    [
        (*PAIR, 5, {}),
        (*EXPLICIT, 6, {}),
        (*GRID, 6, {}),
        (*EXPLICIT, 8, {"chunk": 1}),
        (*GRID, 1, {}),
        (*PAIR, 9, {"memory": "1MB"}),
    ],
)
def test_values_and_gradients_equal_one_device(shape, kind, items, how):
    def member(x, w):
        y, _ = jax.lax.scan(lambda y, _: (jax.nn.relu(jnp.sqrt(y @ w)), None), x, length=2)
        return y, y.sum(), y.max(), 2 * w

    def evaluate(**how):
        mapped = ab.vmap(member, (0, None), (0, "sum", "mean", None), **how)
        y, pull_back = jax.vjp(mapped, abs(normal(0, items, 3)), abs(normal(1, 3, 3)))
        return y, pull_back(y)

    assert_close(evaluate(mesh=mesh(*shape, kind=kind), **how), evaluate(), 1e-4)


def test_a_shared_gradient_is_summed_once():
    def total(w):
        return ab.map(lambda x: w * x, jnp.arange(1.0, 5.0), out_axes="sum", chunk=1, mesh=mesh(2))

    assert jax.grad(total)(1.0) == jax.jit(jax.grad(total))(1.0) == 10


def test_arrays_and_a_context_with_explicit_axes():
    explicit, xs, w = mesh(4, kind=AxisType.Explicit), normal(0, 8, 3), normal(1, 3)

    def total(xs, w, mesh=None):
        return ab.map(lambda x: jnp.sin(x * w) + jnp.ones(3), xs, chunk=1, mesh=mesh).sum()

    expected = jax.grad(total, (0, 1))(xs, w)
    placed = jax.device_put(xs, jax.NamedSharding(explicit, jax.P("members")))
    assert_close(total(placed, w, explicit), total(xs, w))
    with jax.set_mesh(explicit):
        assert_close(
            jax.jit(jax.grad(total, (0, 1)), static_argnums=2)(placed, w, explicit), expected
        )


def test_collectives_are_refused_across_devices():
    with pytest.raises(ValueError, match="`mesh` spreads"):
        ab.vmap(abs, axis_name="i", mesh=mesh(2))(jnp.ones(4))


def rows_on_a_device(tree):
    return {leaf.addressable_shards[0].data.shape[0] for leaf in jax.tree.leaves(tree)}


@pytest.mark.slow
def test_members_are_created_and_stay_on_their_own_devices():
    x, layer = normal(0, 5, 3), nn.Serial(nn.Dense(2), nn.BatchNorm())
    spread, plain = (nn.Ensemble(layer, 8, mesh=m).init(x) for m in (mesh(4), None))
    assert rows_on_a_device(spread) == {2}
    ours, theirs = (model.apply(x, training=True) for model in (spread, plain))
    assert_close(jax.tree.leaves(ours), jax.tree.leaves(theirs))

    members = ab.Members.create(lambda key: layer.init(x, key), keys(8), mesh=mesh(4))
    assert_close(members, ab.Members.create(lambda key: layer.init(x, key), keys(8)))

    def loss(model, x, key):
        return model.apply(x, training=False)[0].sum()

    run = fit(members, loss, optax.adam(0.1), x, epochs=1, mesh=mesh(4))
    assert rows_on_a_device(members) == rows_on_a_device(run.members) == {2}


@pytest.mark.extended
@MESHES
def test_fit_equals_one_device(shape, kind):
    items = [network(i, width) for i, width in enumerate([4, 2, 4, 4, 4, 4])]
    settings = {"epochs": 3, "batch_size": 10, "validation": DATA, "patience": 1}
    ours, theirs = (
        fit(items, noisy_loss, optax.adam(0.3), DATA, mesh=m, **settings)
        for m in (mesh(*shape, kind=kind), None)
    )
    assert_close((ours.members, ours.history), (theirs.members, theirs.history), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "needs_them"), [((4,), False), ((2, 2), True)])
def test_only_splitting_examples_needs_collectives(shape, needs_them):
    ab.clear_caches()
    backend, texts = get_backend(), []
    older = backend.live_executables()

    def read_programs(epoch):
        for executable in backend.live_executables():
            if executable not in older:
                texts.extend(module.to_string() for module in executable.hlo_modules())

    members, devices = [network(i) for i in range(4)], mesh(*shape)
    settings = {"epochs": 1, "batch_size": 8, "mesh": devices, "callback": read_programs}
    fit(members, noisy_loss, optax.adam(0.1), DATA, **settings)
    steps = "".join(text for text in texts if " dot(" in text)
    collectives = "all-reduce", "all-gather", "all-to-all", "collective-", "reduce-scatter"
    assert steps and any(name in steps for name in collectives) == needs_them


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "kind", "batch"), [(*PAIR, 7), (*EXPLICIT, 7), (*EXPLICIT, 8), (*GRID, 7), (*GRID, 8)]
)
def test_data_parallelism_equals_one_device(shape, kind, batch):
    x, devices = normal(0, batch, 3), mesh(*shape, kind=kind)
    model = nn.Serial(nn.Dense(4), nn.BatchNorm(), nn.Dropout(0.5)).init(x)

    def evaluate(model, mesh):
        def total(model):
            y, model = model.apply(x, 0, training=True, mesh=mesh)
            return jnp.sin(y).sum(), (y, model)

        return jax.grad(total, has_aux=True)(model)

    replicated = model.replicate(devices)
    assert len(replicated.weights["0/w"].devices()) == devices.size
    assert len(replicated.unreplicate().weights["0/w"].devices()) == 1
    assert_close(evaluate(replicated, devices), evaluate(model, None), 1e-4)
