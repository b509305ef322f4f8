"""Each layer of many members against a loop over its members."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import abreast as ab
from abreast import nn
from tests.helpers import assert_close, equations, normal, scratch
from tests.nn.custom_layers import Counter, Noise, Scale

X = normal(0, 5, 4)


def block(width=3):
    shared = nn.Shared(nn.Dense(4, name="common"))
    return nn.Serial(nn.Dense(width), nn.BatchNorm(momentum=0.5), nn.Tanh(), nn.Dense(4), shared)


def check(model, oracle, x=X):
    """`oracle(model, x)` gives the output and the members with their new state."""

    def evaluate(run):
        def total(weights, x):
            y, members = run(model.replace(weights=weights), x)
            return jnp.sin(y).sum(), (y, [member.state for member in members])

        return jax.jit(jax.grad(total, (0, 1), has_aux=True))(model.weights, x)

    def ours(model, x):
        y, model = model.apply(x, training=True)
        return y, [model.member(i) for i in range(len(expected[1][1]))]

    expected = evaluate(oracle)
    with jax.checking_leaks():
        assert_close(evaluate(ours), expected, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "mixed"),
    [({}, False), ({"strategy": "loop"}, True), ({"chunk": 2}, False), ({"memory": "1MB"}, True)],
)
def test_ensemble(how, mixed):
    one = block()
    layers = ([one, block(2), one], None) if mixed else (one, 3)

    def oracle(model, xs):
        ys, members = zip(
            *(model.member(i).apply(xs[:, i], training=True) for i in range(3)), strict=True
        )
        return jnp.stack(ys), members

    xs = normal(0, 5, 3, 4)
    check(nn.Ensemble(*layers, in_axis=1, **how).init(xs), oracle, xs)


@pytest.mark.slow
@pytest.mark.parametrize("remat", [False, True])
def test_repeat(remat):
    def oracle(model, x):
        members = []
        for i in range(3):
            x, member = model.member(i).apply(x, training=True)
            members.append(member)
        return x, members

    check(nn.Repeat(block(), 3, remat).init(X), oracle)


@pytest.mark.slow
@pytest.mark.parametrize("parallel", [None, 2])
def test_multi_head(parallel):
    def oracle(model, xs):
        table = [[model.member(h).apply(x, training=True) for h in range(3)] for x in xs]
        return jnp.stack([sum(y for y, _ in row) for row in table]), [m for _, m in table[0]]

    xs = normal(0, 2, 5, 4)
    model = nn.MultiHead(block(), 3, parallel).init(xs)
    check(model, oracle, xs)
    assert model.state["head/1/mean"].shape == (2, 3, 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("experts", "top_k"),
    [((nn.Dense(2), 3), 1), (([nn.Dense(2), [nn.Tanh(), nn.Dense(2)], nn.Dense(2)],), 2)],
)
def test_experts(experts, top_k):
    def oracle(model, x):
        members, chances = (
            [model.member(i) for i in range(3)],
            jax.nn.softmax(x @ model.weights["router"]),
        )
        kept = jnp.where(chances >= jnp.sort(chances)[:, -top_k, None], chances, 0)
        kept = kept / kept.sum(1, keepdims=True) if top_k > 1 else kept
        return sum(kept[:, i, None] * member(x) for i, member in enumerate(members)), members

    check(nn.Experts(*experts, top_k=top_k).init(X), oracle)


def test_the_balance_loss_sums_over_one_call_and_has_a_gradient():
    model = nn.Scan(nn.Experts(Scale(), 3), n_carry=0).init(X[None])

    def oracle(router):
        chances = jax.nn.softmax(X @ router)
        return 2 * 3 * jax.nn.one_hot(chances.argmax(1), 3).mean(0) @ chances.mean(0)

    def ours(router):
        used = model.replace(weights={**model.weights, "layer/router": router}).apply(X[None])[1]
        return nn.balance_loss(used.apply(jnp.stack([X, X]))[1])

    router = model.weights["layer/router"]
    assert_close(jax.jit(jax.value_and_grad(ours))(router), jax.value_and_grad(oracle)(router))


def test_padding_changes_neither_results_nor_the_balance_loss():
    rows, mask = normal(0, 6, 4), jnp.arange(24) % 4 == 0
    padded = jnp.full((24, 4), jnp.nan).at[mask].set(rows)
    plain = nn.Experts(nn.Dense(2), 3, top_k=2).init(rows)
    masked = nn.Experts(nn.Dense(2), 3, top_k=2, masked=True).init((padded, mask))

    def results(weights, model, x):
        y, after = model.replace(weights=weights).apply(x)
        return y.sum() + nn.balance_loss(after), (y, nn.balance_loss(after))

    gradient = jax.jit(jax.grad(results, has_aux=True))
    ours, (y, loss) = gradient(plain.weights, masked, (padded, mask))
    assert_close((ours, (y[mask], loss)), gradient(plain.weights, plain, rows))
    assert not y[~mask].any()


def test_eight_dense_layers_alone_in_a_scan_and_in_a_switch():
    x, many = normal(0, 8, 10, 128), nn.Ensemble(nn.Dense(64), 8, in_axis=0)
    model = many.init(x)
    w = model.weights["layer/w"]
    assert len(np.unique(w[:, 0, 0])) == 8
    assert_close(model(x), x @ w, 1e-4)
    scanned = nn.Scan(many, n_carry=0).init(x[None])
    assert_close(scanned(x[None])[0], x @ scanned.weights["layer/layer/w"], 1e-4)
    switched = nn.Switch(nn.Fn("Cut", lambda x: x[..., :64]), many).init((0, x))
    assert_close(switched((1, x)), x @ switched.weights["1/layer/w"], 1e-4)


@pytest.mark.parametrize("chunk", [None, 1, 3])
def test_a_shared_backbone_is_stored_once_and_runs_once(chunk):
    body = nn.Shared([nn.Dense(7), Counter()])
    model = nn.Ensemble(nn.Serial(body, nn.Dense(2)), 8, chunk=chunk).init(X)
    assert sorted(w.shape for w in model.weights.values()) == [(4, 7), (7,), (8, 2), (8, 7, 2)]
    eqns = equations(model, X)
    products = [
        e for e in eqns if e.primitive.name == "dot_general" and e.invars[1].aval.shape == (4, 7)
    ]
    assert len(products) == 1
    assert not any("f32[4,7]" in str(e) for e in eqns if e.primitive.name == "scan")
    assert list(model.apply(X)[1].state.values()) == [1]


def test_only_shared_crosses_members():
    scale = Scale()
    weights = nn.Serial(scale, nn.Ensemble([scale, nn.Shared(scale), scale])).init(X).weights
    assert {path: w.shape for path, w in weights.items()} == {"0/w": (), "1/0/w": (2,)}


@pytest.mark.slow
def test_they_nest_and_every_member_draws_its_own():
    inner = nn.MultiHead(nn.Repeat([nn.Experts(Noise(), 2), Noise(), Counter()], 2), 2)
    model = nn.Ensemble([nn.Scan(inner, n_carry=0)] * 3).init(jnp.ones((2, 2, 1, 4)))
    assert model.state["0/layer/head/block/2/count"].shape == (3, 2, 2, 2)
    run = jax.jit(lambda model: model.apply(jnp.ones((2, 2, 1, 4)), rng=0))
    y, after = run(model)
    assert len(np.unique(y)) == y.size and (after.state["0/layer/head/block/2/count"] == 2).all()
    masks = [nn.Ensemble(nn.Dropout(0.5), 3, chunk=c)(jnp.ones(64), 0, True) for c in (1, 2, 3)]
    assert len(np.unique(masks[0], axis=0)) == 3 and len(np.unique(masks, axis=0)) == 1


def test_shared_draws_once_under_a_custom_backward():
    class Straight(nn.Remat):
        def backward(self, scope, x, y, grad):
            return grad, {}

    for inner, distinct in [(nn.Shared(Noise()), 1), (Noise(), 3)]:
        assert len(np.unique(nn.Ensemble(Straight(inner), 3)(X, rng=0), axis=0)) == distinct


def test_members_may_not_fight_over_shared_state():
    net = nn.Ensemble([nn.Dense(4), nn.Shared(nn.BatchNorm())], 2)
    with pytest.raises(nn.LayerError, match=r"shared state.*can differ between members"):
        net.init(X).apply(X, training=True)


def test_reversible_equals_ordinary_differentiation_of_its_blocks():
    def half(weights, name, block, x):
        w, b = weights[f"{name}/0/w"][block], weights[f"{name}/0/b"][block]
        return jnp.tanh(x @ w + b)

    def by_hand(weights, pair):
        a, b = pair
        for block in range(3):
            a = a + half(weights, "f", block, b)
            b = b + half(weights, "g", block, a)
        return a, b

    def outcome(fn):
        def total(weights, pair):
            a, b = fn(weights, pair)
            return jnp.sin(a * b).sum()

        return jax.jit(jax.value_and_grad(total, (0, 1)))(model.weights, (X, -X))

    model = nn.Reversible([nn.Dense(4), nn.Tanh()], [nn.Dense(4), nn.Tanh()], 3).init((X, X))
    assert_close(outcome(lambda w, pair: model.replace(weights=w)(pair)), outcome(by_hand), 1e-4)


@pytest.mark.slow
def test_reversible_replays_dropout_and_state_as_its_forward_pass_had_them():
    class Stored(nn.Reversible):
        backward = nn.Layer.backward

    f, g = [block(), nn.Dropout(0.3)], [nn.Dropout(0.3), nn.Dense(4), nn.Tanh()]
    nets = [
        nn.Serial(Noise(), cls(f, g, 3), nn.Multiply(), Noise()) for cls in (nn.Reversible, Stored)
    ]
    model = nets[0].init((X, X))

    def evaluate(net):
        def total(weights, x):
            y, state = net.pure_fn(x, weights, model.state, 0, training=True)
            return jnp.sin(y / 9).sum(), state

        return jax.jit(jax.value_and_grad(total, (0, 1), has_aux=True))(model.weights, (X, -X))

    assert_close(*map(evaluate, nets), 1e-4)


def test_layers_that_are_pytrees_stay_apart_by_their_arrays():
    @jax.tree_util.register_dataclass
    class Times(nn.Layer):
        factor: jax.Array

        def forward(self, scope, x):
            return self.factor * x

    assert nn.Ensemble([Times(jnp.ones(1)), Times(jnp.zeros(1))])(jnp.ones(1)).tolist() == [
        [1],
        [0],
    ]


def test_depth_costs_neither_program_size_nor_reversible_memory():
    x = jax.ShapeDtypeStruct((512, 16), jnp.float32)

    def cost(measure, net):
        gradient = jax.grad(lambda model, x: model((x, x))[0].sum(), 1)
        return measure(gradient, ab.fast_eval_shape(net.init, (x, x)), x)

    half = [nn.Dense(64), nn.Relu(), nn.Dense(16)]
    assert cost(scratch, nn.Reversible(half, half, 32)) < 1.3 * cost(
        scratch, nn.Reversible(half, half, 4)
    )
    sizes = {len(cost(equations, nn.Repeat([nn.Swap(), half], n))) for n in (4, 48)}
    assert len(sizes) == 1


def test_lora_starts_as_its_layer_and_trains_alone():
    base = nn.Serial(nn.Dense(4, name="a"), nn.Repeat(nn.Dense(4), 2), nn.Dense(2)).init(X)
    model = nn.add_lora(base, 2, lambda path: path != "2", alpha=6)
    assert_close(model(X), base(X))
    assert [p for p in model.weights if "lora_b" in p] == ["1/block/lora_b", "a/lora_b"]
    a, b = model.weights["a/lora_a"], normal(1, 2, 4)
    merged = base.replace(weights={**base.weights, "a/w": base.weights["a/w"] + 3 * a @ b})
    assert_close(model.replace(weights={**model.weights, "a/lora_b": b})(X), merged(X), 1e-4)
    with pytest.raises(ValueError, match="selects none"):
        nn.add_lora(base, 2, lambda path: False)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.Ensemble(Scale()), "one layer and `n`"),
        (lambda: nn.Ensemble([Scale(), nn.Add()]), "Member 1 has"),
        (lambda: nn.Experts(Scale(), 2, top_k=3), "only 2 experts"),
        (lambda: nn.Repeat(nn.Add(), 2), "must give as many"),
        (lambda: nn.MultiHead(Scale(), 2, 1, "1GB"), "not both"),
        (lambda: nn.Ensemble(Scale(), 2).init(X).member(2), "out of range"),
        (lambda: Scale().init(X).member(0), "`path` must name"),
    ],
)
def test_bad_input(build, message):
    with pytest.raises((ValueError, IndexError), match=message):
        build()
