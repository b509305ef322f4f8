"""A user's layer can do what the built-in ones do."""

import jax
import jax.numpy as jnp
import optax
import pytest

import abreast as ab
from abreast import nn
from tests.helpers import assert_close, normal
from tests.nn.custom_layers import Noise

X = normal(0, 5, 3)


class OwnDropout(nn.Layer):
    def forward(self, scope, x):
        if not scope.is_training_for("OwnDropout"):
            return x
        key = scope.rng()
        return (
            x if scope.shapes_only else jnp.where(jax.random.bernoulli(key, 0.5, x.shape), 2 * x, 0)
        )


class OwnShared(nn.Layer):
    has_members = True
    layer: nn.Layer

    def forward(self, scope, x):
        return scope.run_shared(self.layer, x)


class OwnEnsemble(nn.Layer):
    """A plain loop over three members."""

    has_members = True
    layer: nn.Layer

    def forward(self, scope, x):
        def member(scope, i):
            return scope.run_member(self.layer, x, name="layer", index=i, members=range(3))

        def rows(i):
            own = f"{scope.path}/layer/"
            return {p: w[i] if p.startswith(own) else w for p, w in lifted.weights.items()}

        lifted = nn.lift(scope, member)
        return jnp.stack([lifted(rows(i), {}, lifted.key, i)[0] for i in range(3)])


@pytest.mark.slow
def test_own_layers_equal_the_built_in_ones():
    def net(ensemble, shared, dropout):
        return nn.Serial(ensemble(nn.Serial(shared(nn.Dense(3)), nn.Dense(2), dropout, Noise())))

    def outcome(model):
        def total(model):
            return jnp.sin(model.apply(X, 1, training=True)[0]).sum()

        value, gradient = jax.value_and_grad(total)(model)
        return value, gradient.weights, model.member(1).weights

    own = net(OwnEnsemble, OwnShared, OwnDropout()).init(X)
    built_in = net(lambda layer: nn.Ensemble(layer, 3), nn.Shared, nn.Dropout(0.5)).init(X)
    assert_close(outcome(own), outcome(built_in))


def test_a_layer_sees_when_only_shapes_matter():
    seen = []
    layer = nn.transform(lambda scope, x: seen.append((scope.initializing, scope.shapes_only)) or x)
    model = layer.init(X)
    ab.fast_eval_shape(model, X)
    model(X)
    assert seen == [(True, True), (False, True), (False, False)]


def test_fit_refuses_an_own_layer_that_never_trains():
    model = nn.Serial(nn.Dense(2), OwnDropout()).init(X)
    with pytest.raises(ValueError, match="OwnDropout"):
        ab.fit([model], lambda m, x, _: m(x).sum(), optax.sgd(0.1), X, epochs=1, progress=False)
