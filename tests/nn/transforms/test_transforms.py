"""One table of transforms against one table of layers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from abreast import nn
from tests.helpers import assert_close, compilations, normal
from tests.nn.custom_layers import Counter, Noise, Scale, Sine

X = normal(0, 3, 4)


def identity(scope, x):
    return x


def twice(scope, f, x):
    return f(scope, f(scope, x))


def once(scope, f, x):
    return f(scope, x)


def while_twice(scope, f, x):
    def body(scope, loop):
        return loop[0] + 1, f(scope, loop[1])

    return nn.while_loop(scope, lambda scope, loop: loop[0] < 2, body, (0, x))[1]


def through_aux(transform):
    def run(scope, f, x):
        result = transform(scope, lambda s, x: (x.sum(), f(s, x)), has_aux=True)(x)
        return result[1] if transform is nn.grad else result[0][1]

    return run


def pairwise(scope, f, x):
    return nn.associative_scan(scope, lambda s, a, b: f(s, b), jnp.stack([x, x]))[1]


# Each with the plain Python that it must equal.
TRANSFORMS = {
    "cond": (lambda s, f, x: nn.cond(s, x.sum() < 99, f, identity, x), once),
    "cond, not taken": (lambda s, f, x: nn.cond(s, False, f, identity, x), lambda s, f, x: x),
    "switch": (lambda s, f, x: nn.switch(s, 1, [identity, f], x), once),
    "scan": (lambda s, f, x: nn.scan(s, lambda s, c, _: (f(s, c), 0), x, length=2)[0], twice),
    "fori_loop": (lambda s, f, x: nn.fori_loop(s, 0, 2, lambda s, i, c: f(s, c), x), twice),
    "while_loop": (while_twice, twice),
    "associative_scan": (pairwise, once),
    "vmap": (lambda s, f, x: nn.vmap(s, f)(jnp.stack([x, x]))[1], once),
    "jit": (lambda s, f, x: nn.jit(s, f)(x), once),
    "remat": (lambda s, f, x: nn.remat(s, f)(x), once),
    "named_call": (lambda s, f, x: nn.named_call(s, f)(x), once),
    "grad": (through_aux(nn.grad), once),
    "value_and_grad": (through_aux(nn.value_and_grad), once),
}
LAYERS = {
    "dense": lambda: nn.Dense(4),
    "counter": Counter,
    "batch norm": lambda: nn.BatchNorm(momentum=0.5),
    "custom backward": Sine,
}
REFUSED = {
    ("associative_scan", "counter"): "read-only",
    ("associative_scan", "batch norm"): "read-only",
    ("vmap", "batch norm"): "nn.Ensemble",
}


def compiled(net, has_gradient):
    def total(weights, x, state):
        y, state = net.pure_fn(x, weights, state, training=True)
        return jnp.sin(y).sum(), (y, state)

    return jax.jit(jax.value_and_grad(total, (0, 1), has_aux=True) if has_gradient else total)


@functools.cache
def in_plain_python(plain, layer, has_gradient):
    held = LAYERS[layer]()
    net = nn.transform(lambda scope, x: plain(scope, lambda s, x: s.run(held, x), x))
    return compiled(net, has_gradient)


@pytest.mark.slow
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_equals_plain_python(transform, layer):
    (lifted, plain), make = TRANSFORMS[transform], LAYERS[layer]
    ours = nn.transform(lambda scope, x: lifted(scope, lambda s, x: s.run(make(), x), x))
    if message := REFUSED.get((transform, layer)):
        with pytest.raises(nn.LayerError, match=message):
            ours.init(X).apply(X, training=True)
        return
    has_gradient = transform != "while_loop"
    with jax.checking_leaks():
        model = ours.init(X)
        result = compiled(ours, has_gradient)(model.weights, X, model.state)
    assert {path.split("/")[0] for path in (*model.weights, *model.state)} == {
        f"{type(make()).__name__}_0"
    }
    expected = in_plain_python(plain, layer, has_gradient)(model.weights, X, model.state)
    assert_close(result, expected, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("transform", ["cond", "switch", "jit", "remat", "named_call", "grad"])
def test_a_single_call_draws_as_plain_python_does(transform):
    def net(run):
        def noise(scope, x):
            return scope.run(Noise(), x)

        return nn.transform(lambda scope, x: noise(scope, run(scope, noise, noise(scope, x))))

    assert_close(*(net(run)(X, rng=1) for run in TRANSFORMS[transform]))


def masks_of_scan(scope, **options):
    def step(scope, carry, x):
        return carry, scope.run(nn.Dropout(0.5), x)

    return nn.scan(scope, step, None, jnp.ones((3, 64)), **options)[1]


def masks_of_fori(scope, **options):
    def step(scope, i, masks):
        return masks.at[i].set(scope.run(nn.Dropout(0.5), masks[i]))

    return nn.fori_loop(scope, 0, 3, step, jnp.ones((3, 64)), **options)


def masks_of_while(scope, **options):
    def step(scope, loop):
        return loop[0] + 1, loop[1].at[loop[0]].set(scope.run(nn.Dropout(0.5), jnp.ones(64)))

    return nn.while_loop(scope, lambda _, c: c[0] < 3, step, (0, jnp.ones((3, 64))), **options)[1]


def masks_of_vmap(scope, **options):
    return nn.vmap(scope, lambda s, x: s.run(nn.Dropout(0.5), x), **options)(jnp.ones((3, 64)))


@pytest.mark.slow
@pytest.mark.parametrize("masks", [masks_of_scan, masks_of_fori, masks_of_while, masks_of_vmap])
def test_each_step_and_item_draws_afresh(masks):
    net = nn.transform(lambda s, _: [masks(s, split_rng=split) for split in (True, False) * 2])
    first, second = jax.jit(lambda: [net(rng=0, training=True) for _ in range(2)])()
    assert_close(second, first)
    split, whole, split_again, whole_again = first
    assert len(np.unique(np.concatenate([split, split_again]), axis=0)) == 6
    assert len(np.unique(np.concatenate([whole, whole_again]), axis=0)) == 2


def test_branches_and_bodies_traced_twice_keep_their_names():
    outside = Scale()

    def forward(scope, x):
        def body(scope, carry, _):  # the weak carry makes scan trace this twice
            return scope.run(
                Scale(), scope.run(outside, carry + x.astype(jnp.bfloat16).sum())
            ), None

        x = nn.cond(scope, True, lambda s: s.run(nn.Dense(4), x), lambda s: s.run(nn.Dense(4), x))
        return scope.run(Scale(), nn.scan(scope, body, 0, length=2)[0])

    paths = {path.split("/")[0] for path in nn.transform(forward).init(X).weights}
    assert paths == {"Dense_0", "Dense_1", "Scale_0", "Scale_1", "Scale_2"}


def test_grad_differentiates_the_arguments():
    net = nn.transform(lambda s, x: nn.grad(s, lambda s, x: s.run(Sine(), x).sum())(x))
    assert_close(net.init(X)(X), jnp.cos(X))


def test_jit_takes_static_arguments_and_compiles_once():
    def power(scope, x, n):
        return scope.run(Scale(), x) ** int(n)

    model = nn.transform(lambda scope, x: nn.jit(scope, power, static_argnums=1)(x, 3)).init(X)
    assert_close(model(X), X**3)
    with compilations() as seen:
        model(X)
    assert not seen


@pytest.mark.parametrize("layer", [Counter, Noise])
@pytest.mark.parametrize(
    "raw",
    [
        lambda s, f, x: jax.vmap(lambda x: f(s, x))(x),
        lambda s, f, x: jax.lax.scan(lambda c, _: (f(s, c), 0), x, length=2)[0],
        lambda s, f, x: jax.jit(lambda x: nn.remat(s, f)(x))(x),
        lambda s, f, x: nn.remat(s, lambda _, x: f(s, x))(x),
    ],
)
def test_state_and_draws_under_a_raw_transform_are_refused(raw, layer):
    net = nn.transform(lambda scope, x: raw(scope, lambda s, x: s.run(layer(), x), x))
    with pytest.raises(nn.LayerError, match=r"raw JAX transform.*nn.scan"):
        net.init(X)


def test_a_scope_ends_with_its_call():
    kept = []
    nn.transform(lambda scope, x: kept.append(scope))(X)
    with pytest.raises(RuntimeError, match="after its call had ended"):
        kept[0].run(Scale(), X)
