import copy
import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import abreast as ab
from abreast import nn
from tests.helpers import assert_close, equations, keys, normal
from tests.nn.custom_layers import ONES, Counter, Noise, Scale, Sine

X = normal(0, 5, 4)


def test_paths_come_from_fields_indices_names_and_order():
    class Block(nn.Layer):
        first: nn.Layer
        rest: list

        def forward(self, scope, x):
            for layer in (self.first, *self.rest, Scale(), Scale(name="own"), Scale()):
                x = scope.run(layer, x)
            return x

    net = nn.Serial(Block(Scale(), [Scale(), Scale(name="last")]), Scale(name="head"))
    expected = ["0/Scale_0", "0/Scale_1", "0/first", "0/last", "0/own", "0/rest/0", "head"]
    assert list(net.init(X).weights) == [f"{path}/w" for path in expected]
    with pytest.raises(ValueError, match="Two different layers have the path 'a'"):
        nn.Serial(Scale(name="a"), Scale(name="a")).init(X)


def test_a_layer_used_twice_has_one_weight(tmp_path):
    scale = Scale()
    net = nn.Serial(nn.Branch(scale, [nn.Fn("Twice", lambda x: 2 * x), scale]), nn.Add())
    for same in (net, copy.deepcopy(net)):
        model = same.init(jnp.ones(()))
        gradient = jax.jit(jax.grad(lambda model: model(jnp.ones(()))))(model)
        assert gradient.weights == {"0/0/w": 3}
    optax.apply_updates(model, gradient).save(tmp_path / "m")
    assert net.init_from_file(tmp_path / "m")(jnp.ones(())) == 12


def test_equality_includes_ties():
    dense = nn.Dense(4)
    tied, apart = nn.Serial(dense, dense), nn.Serial(nn.Dense(4), nn.Dense(4))
    assert tied != apart and apart == nn.Serial(nn.Dense(4), nn.Dense(4))
    assert len({tied, copy.deepcopy(tied), apart}) == 2
    weights = apart.init(X).weights
    run = jax.jit(lambda layer: layer.pure_fn(X, weights, {})[0], static_argnums=0)
    assert_close(run(tied), X @ weights["0/w"] @ weights["0/w"])
    assert_close(run(apart), X @ weights["0/w"] @ weights["1/w"])

    def beside(first, held):
        return nn.Serial(first, nn.transform(lambda scope, x: scope.run(held, x)))

    assert beside(dense, dense) != beside(dense, nn.Dense(4))
    assert len(beside(dense, dense).init(X).weights) == 2


def test_pickling_keeps_ties_and_layers_cannot_change():
    scale = Scale()
    copied = pickle.loads(pickle.dumps(nn.Serial(scale, scale)))
    assert copied.sublayers[0] is copied.sublayers[1]
    with pytest.raises(dataclasses.FrozenInstanceError):
        nn.Dense(3).width = 4


def test_equal_layers_are_traced_once_but_ties_are_still_seen():
    traces, outside = [], Scale()

    class Spy(nn.Layer):
        def forward(self, scope, x):
            traces.append(1)
            return scope.run(Scale(), x)

    assert len(nn.Serial([Spy() for _ in range(9)]).init(X).weights) == 9 and len(traces) == 1
    net = nn.Serial(nn.Serial(Scale()), outside, nn.Serial(outside), nn.Serial(Scale()))
    assert list(net.init(X).weights) == ["0/0/w", "1/w", "3/0/w"]
    holder = {"layer": Scale()}
    users = [nn.transform(lambda scope, x: scope.run(holder["layer"], x)) for _ in range(2)]
    assert list(nn.Serial(users).init(X).weights) == ["0/Scale_0/w"]


def test_an_array_depends_only_on_the_seed_and_its_path():
    small, large = (nn.Serial([nn.Dense(4) for _ in range(n)]).init(X, 1).weights for n in (1, 3))
    assert_close(small["0/w"], large["0/w"])
    assert not np.allclose(large["0/w"], large["1/w"])
    members = ab.Members.create(lambda key: nn.Dense(4).init(X, key), keys(3))
    assert_close(members[2], nn.Dense(4).init(X, keys(3)[2]))


def test_an_initializer_may_use_jnp_arithmetic_but_not_the_input():
    def layer(scale):
        def forward(scope, x):
            return x * scope.weight("w", (), jax.nn.initializers.constant(scale(x)))

        return nn.Serial(nn.Dense(4), nn.transform(forward))

    assert layer(lambda x: 1 / jnp.sqrt(x.shape[-1])).init(X).weights["1/w"] == 0.5
    with pytest.raises(ValueError, match="initializer of '1/w' depends on the layer's input"):
        layer(jnp.mean).init(X)


def test_shapes_run_no_initializer_and_leave_no_cheap_trace():
    def refuse(key, shape, dtype):
        raise AssertionError

    net = nn.Serial(nn.Dense(3, kernel_init=refuse), nn.BatchNorm(), nn.Dropout(0.5))
    assert net.output_signature(X, training=True).shape == (5, 3)
    assert ab.fast_eval_shape(net.init, X).weights["0/w"].shape == (4, 3)

    model = nn.Serial(nn.Relu(), nn.Dense(4), nn.Dense(4), nn.BatchNorm(), nn.Dropout(0.5)).init(X)
    step = jax.jit(lambda model, key: model.apply(X, key, training=True))
    key, seen = jax.random.key(0), []

    def spying(model, key):
        seen.extend(eqn.primitive.name for eqn in equations(step, model, key))
        return step(model, key)

    shapes = ab.fast_eval_shape(spying, model, key)
    assert seen.count("dot_general") == 1 and not any("random" in name for name in seen)
    assert jax.tree.leaves(shapes) == jax.tree.leaves(jax.eval_shape(step, model, key))
    assert_close(step(model, key), model.apply(X, key, training=True))


def test_fast_eval_shape_equals_jax_on_any_pure_function():
    def fn(x, *, key):
        return {"twice": (x, x), "weak": 1.0, "key": key, "none": None, "int": np.int8(1), "y": x.T}

    args = normal(0, 2, 3), keys(2)
    ours, theirs = (f(fn, args[0], key=args[1]) for f in (ab.fast_eval_shape, jax.eval_shape))
    assert ours == theirs


def test_eval_shape_leaves_state_keys_and_names_untouched():
    def forward(scope, x, peek):
        if peek:
            block = nn.Serial(nn.BatchNorm(), Noise(), Scale())
            assert nn.eval_shape(scope, lambda scope, x: scope.run(block, x), x).shape == x.shape
        return scope.run(nn.Serial(Noise(), Counter()), x)

    one, other = (
        nn.transform(lambda scope, x, peek=peek: forward(scope, x, peek)).init(X).apply(X, 0, True)
        for peek in (True, False)
    )
    assert_close((one[0], one[1].weights, one[1].state), (other[0], {}, other[1].state))


def test_a_custom_backward_is_used_for_inputs_and_weights():
    class Reversed(nn.Layer):
        def forward(self, scope, x):
            return scope.run(Counter(), x) * scope.weight("w", (), ONES)

        def backward(self, scope, x, y, grad):
            return -grad, {"w": 7.0}

    model = nn.Serial(Reversed()).init(X)
    run = jax.jit(lambda weights, x: model.layer.pure_fn(x, weights, model.state))
    gradients, state = jax.grad(lambda *a: (run(*a)[0].sum(), run(*a)[1]), (0, 1), has_aux=True)(
        model.weights, X
    )
    assert_close((gradients, state), (({"0/w": 7.0}, -jnp.ones_like(X)), {"0/Counter_0/count": 1}))

    class Forgetful(Sine):
        def backward(self, scope, x, y, grad):
            return grad, {}

    with pytest.raises(nn.LayerError, match=r"for each of the weights \['w'\]"):
        jax.grad(lambda model: model(X).sum())(Forgetful().init(X))


def test_fn_counts_its_inputs():
    assert (nn.Fn("F", lambda a, b, c: a).n_in, nn.Fn("G", lambda: 5)()) == (3, 5)
    for f in (lambda a=1: a, lambda *a: a, lambda **a: a):
        with pytest.raises(ValueError, match="cannot have the parameter"):
            nn.Fn("F", f)


def test_an_error_names_the_starved_layer_once():
    starved = nn.Gate()
    net = nn.Serial(nn.Relu(), nn.Serial(nn.Swap(), starved))
    with pytest.raises(nn.LayerError) as caught:
        net((X, X))
    message = str(caught.value)
    assert "Gate() at '1/1'" in message and "starved = nn.Gate()" in message
    assert "takes 3 inputs, but gets 2" in message and __file__ in message


def test_an_error_is_short_and_chained_at_any_depth():
    namespace = {"nn": nn}
    exec(compile("\nbad = nn.Fn('Bad', lambda x: x @ x)", r"C:\Users\é\net.py", "exec"), namespace)
    with pytest.raises(nn.LayerError) as caught:
        nn.Serial(nn.Remat(nn.Residual(nn.Serial(namespace["bad"])))).init(X)
    lines = str(caught.value).splitlines()
    assert len(lines) == 4 and "'0/layer/0/0'" in lines[0] and "float32[5, 4]" in lines[2]
    assert r'File "C:\Users\é\net.py", line 2' in lines[1]
    assert isinstance(caught.value.__cause__, TypeError)


def test_misuse_is_explained():
    with pytest.raises(nn.LayerError, match="no key was given"):
        nn.Dropout(0.5)(X, training=True)
    with pytest.raises(nn.LayerError, match="Get them from init"):
        nn.Dense(2)(X)
    with pytest.raises(nn.LayerError, match=r"\(4, 2\), but this input needs \(5, 2\)"):
        nn.Dense(2).init(X)(X.T)
    with pytest.raises(TypeError, match="Call it"):
        nn.Serial(nn.Relu)


def test_habits_from_other_libraries_are_explained():
    with pytest.raises(TypeError, match="only the output's width"):
        nn.Dense(3, 8)
    with pytest.raises(ValueError, match=r"init\(x, rng\)"):
        nn.Dense(3).init(jax.random.key(0), jnp.ones(2))
    with pytest.raises(nn.LayerError, match="ShapeDtypeStruct"):
        nn.Dense(3).init((30, 3))


def test_numpy_inputs_act_as_they_do_in_a_jit():
    x = np.arange(6.0).reshape(2, 3)
    model = nn.Serial(nn.LayerNorm(), nn.Dense(2)).init(x)
    assert_close(model(x), jax.jit(model.__call__)(x))
    assert nn.Add()((x, x)).dtype == jnp.float32


def test_repr_summary_and_shape_agreement():
    net = nn.Serial(nn.Dense(3), nn.Residual(nn.BatchNorm(name="norm")))
    assert repr(net).splitlines() == [
        "Serial()",
        "  0: Dense(width=3)",
        "  1: Residual()",
        "    norm: BatchNorm(name='norm')",
    ]
    rows = [line.split()[:3] for line in net.init(X).summary().splitlines()]
    assert ["total", "weight", "21"] in rows and ["1/norm/mean", "state", "float32"] in rows
    assert nn.check_shape_agreement(net, X) == (5, 3)
    fickle = nn.transform(lambda scope, x: x[0] if scope.initializing else x)
    with pytest.raises(nn.LayerError, match="predicts"):
        nn.check_shape_agreement(fickle, X)


@pytest.mark.slow
def test_models_train_in_fit_with_their_batch_statistics():
    net = nn.Serial(nn.Dense(3), nn.BatchNorm(momentum=0.5))
    models, optimizer = [net.init(X, i) for i in range(2)], optax.adamw(0.1, weight_decay=0.5)

    def loss(model, batch, key):
        y, model = model.apply(batch, key, training=True)
        return jnp.sin(y + batch[:, :3]).mean(), model

    run = ab.fit(models, loss, optax.sgd(0.1), X, epochs=3, progress=False)
    for model, trained in zip(models, run.members, strict=True):
        for _ in range(3):
            gradient, after = jax.grad(loss, has_aux=True)(model, X, None)
            weights = jax.tree.map(lambda w, g: w - 0.1 * g, model.weights, gradient.weights)
            model = after.replace(weights=weights)
        assert_close(trained, model, 1e-4)

    def in_inference(model, batch, key):
        return model.apply(batch, training=False)[0].sum()

    frozen = ab.fit(models, in_inference, optimizer, X, epochs=1, progress=False)
    assert_close(frozen.members[0].state, models[0].state)


def test_models_of_one_architecture_are_one_kind_whatever_their_first_batch():
    members = ab.Members(nn.Serial(nn.Dense(2), None).init(normal(0, n, 4)) for n in (5, 6, 7))
    assert repr(members) == "Members(3 of 1 kind)"
    assert_close(nn.Serial(None)(X), X, 0)


def test_a_layer_with_default_initializers_pickles():
    assert pickle.loads(pickle.dumps(nn.Dense(3))) == nn.Dense(3)
