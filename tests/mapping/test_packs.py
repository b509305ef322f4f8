"""Maps of kinds that differ in sizes, numbers or activations: one program, the loop's results."""

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from hypothesis import given
from hypothesis import strategies as st

import abreast as ab
from abreast import nn
from tests.fuzz.packs import poisoned
from tests.fuzz.vocabulary import straight_through
from tests.helpers import (
    assert_close,
    compilations,
    devices,
    equations,
    few_examples,
    keys,
    loop,
    normal,
)

X, SEQUENCES, IMAGES = normal(0, 5, 3), normal(1, 2, 4, 3), normal(2, 2, 4, 4, 2)
IDS, KEYS = np.array([[0, 3, 1], [4, 4, 2]]), list(keys(3))
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def _plan_afresh():
    ab.clear_caches()  # a plan does not know under which costs it was made


def mlp(seed, width):
    return {"w": normal(seed, 3, width), "b": normal(seed, width), "v": normal(seed, width, 2)}


def forward(net, x=X):
    return jnp.tanh(x @ net["w"] + net["b"]) @ net["v"] / len(net["b"])


NETS = [mlp(seed, width) for seed, width in enumerate([4, 7, 2, 7])]


def assert_packed_like_the_loop(fn, items, *others, **options):
    """In values and gradients, with NaN in the padding."""
    weights, rest = ab.partition(items)

    def with_gradient(mapper):
        def score(weights):
            outputs = mapper(fn, ab.combine(weights, rest), *others)
            return sum(jnp.sin(x).sum() for x in jax.tree.leaves(outputs)), outputs

        return jax.jit(jax.grad(score, has_aux=True))(weights)

    with poisoned():
        *_inner, plan = ab.explain(lambda: ab.map(fn, items, *others, **options))
        assert plan.kinds > plan.programs == 1, plan.apart
        actual = with_gradient(lambda *args: ab.map(*args, **options))
    assert_close(actual, with_gradient(loop), 1e-4)


LAYERS = {
    "dropout": (lambda n: [nn.Dense(n), nn.Relu(), nn.Dropout(1 / n)], X),
    "activations": (lambda n: [nn.Dense(4), [nn.Relu, nn.Gelu, nn.Tanh][n % 3]()], X),
    "slopes": (lambda n: [nn.Dense(4), nn.LeakyRelu(1 / n)], X),
    "norms": (lambda n: [nn.Dense(n + 1), nn.BatchNorm(), nn.LayerNorm(), nn.Softmax()], X),
    "channels": (
        lambda n: [nn.Conv(n, (3, 3)), nn.MaxPool((2, 2)), nn.Conv(n + 1, (2, 2)), nn.Flatten()],
        IMAGES,
    ),
    "depthwise": (
        lambda n: [nn.Conv(n, (1, 1)), nn.Conv(n, (3, 3), groups=n), nn.Flatten()],
        IMAGES,
    ),
    "experts": (lambda n: nn.Experts([nn.Dense(n), nn.Relu(), nn.Dense(3)], 3, top_k=2), X),
    "lstm": (nn.LSTM, SEQUENCES),
    "gru": (nn.GRU, SEQUENCES),
    "heads": (lambda n: nn.Attention(2 * n, n, causal=True, dropout=0.2), SEQUENCES),
    "head sizes": (lambda n: nn.Attention(2 * n, 2, dropout=0.2), SEQUENCES),
    "embeddings": (lambda n: nn.Embedding(3 + n, n), IDS),
    "ranks": (lambda n: nn.LoRA(nn.Dense(4), n), X),
    "depths of a repeat": (lambda n: nn.Repeat(nn.Serial(nn.Dense(3), nn.Tanh()), n), X),
}
QUICK = "dropout", "activations", "slopes"


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n in QUICK else slow) for n in LAYERS]
)
def test_our_layers(name):
    make, x = LAYERS[name]
    sizes = (2, 4, 3) if name in QUICK else (3, 4)
    models = [nn.Serial(make(n), nn.Dense(2)).init(x, n) for n in sizes]
    # Some weights start at zero, where a wrong gradient would not show.
    models = [
        model.replace(weights=jax.tree.map(lambda w: w + 0.3 * normal(0, *w.shape), model.weights))
        for model in models
    ]
    assert_packed_like_the_loop(
        lambda m, key: m.apply(x, key, training=True)[0], models, KEYS[: len(sizes)]
    )


class LinenNet(linen.Module):
    width: int

    @linen.compact
    def __call__(self, x):
        x = linen.gelu(linen.LayerNorm()(linen.Dense(self.width)(x)))
        return linen.Dense(2)(linen.Dropout(1 / self.width, deterministic=False)(x))


def with_linen(widths):
    def call(name, variables, key):
        return LinenNet(int(name)).apply(variables, X, rngs=key)

    weights = [LinenNet(n).init(jax.random.key(n), X) for n in widths]
    return lambda item, key: call(*item, key), list(zip(map(str, widths), weights, strict=True))


def with_nnx(widths):
    def make(width):
        rngs = nnx.Rngs(width)
        layers = nnx.Linear(3, width, rngs=rngs), nnx.relu, nnx.Linear(width, 2, rngs=rngs)
        return nnx.Sequential(*layers)

    return lambda net, key: net(X), list(map(make, widths))


def with_equinox(widths):
    triples = zip(widths, (jax.nn.relu, jax.nn.gelu), keys(2), strict=True)
    nets = [eqx.nn.MLP(3, 2, width, 2, activation, key=key) for width, activation, key in triples]
    return lambda net, key: jax.vmap(net)(X), nets


def with_haiku(widths):
    @hk.transform
    def net(width):
        return hk.nets.MLP([width, 2])(X, dropout_rate=0.3, rng=hk.next_rng_key())

    def call(params, key):
        return net.apply(params, key, len(params["mlp/~/linear_0"]["b"]))

    return call, [net.init(jax.random.key(width), width) for width in widths]


@slow
@pytest.mark.parametrize("framework", [with_linen, with_nnx, with_equinox, with_haiku])
def test_each_framework(framework):
    assert_packed_like_the_loop(*framework([3, 5]), KEYS[:2])


@slow
@few_examples
@given(
    st.lists(st.integers(2, 9), min_size=2, max_size=5).filter(lambda widths: len({*widths}) > 1),
    st.sampled_from([{}, {"chunk": 2}, {"strategy": "scan"}, {"strategy": "vmap"}]),
    st.sampled_from([np.nan, np.inf]),
)
def test_any_widths_keep_each_members_draws(widths, options, poison):
    def noisy(net, key):
        return jax.random.normal(key, (2, *net["w"].shape)).reshape(6, -1) @ net["v"]

    nets, own_keys = [mlp(*pair) for pair in enumerate(widths)], keys(len(widths))
    with poisoned(poison):
        assert_close(ab.map(noisy, nets, own_keys, **options), loop(noisy, nets, own_keys), 1e-4)


def test_vmap_and_a_call_of_members_pack_under_jvp():
    models = [nn.Serial(nn.Dense(n), nn.Relu(), nn.Dense(2)).init(X, n) for n in (3, 5, 4)]
    members, expected = ab.Members(models), [jax.jvp(lambda m: m(X), [m], [m]) for m in models]
    for call in (lambda members: members(X), ab.vmap(lambda model: model(X))):
        with poisoned():
            assert [plan.programs for plan in ab.explain(call, members)] == [1]
            actual = jax.jvp(call, [members], [members])
        assert_close(actual, loop(lambda pair: pair, expected))


def test_a_second_derivative_in_steps_keeps_the_users_rule():
    rows = [net["b"] for net in NETS]

    def second(mapper):
        def total(rows):
            return mapper(lambda x: straight_through(x) @ x, rows).sum()

        return jax.jvp(jax.value_and_grad(total), (rows,), (rows,))

    with poisoned():
        actual = second(lambda *args: ab.map(*args, chunk=2))
    assert_close(actual, second(loop))


@slow
def test_an_ensemble_of_a_list_packs_and_keeps_its_state():
    def make(n):
        return nn.Serial(nn.Dense(n), nn.BatchNorm(), nn.Dense(2))

    model = nn.Ensemble([make(n) for n in (3, 5, 4)]).init(X)
    with poisoned():
        assert [plan.programs for plan in ab.explain(model, X)] == [1]
        outputs, after = model.apply(X, training=True)
    for i in range(3):
        assert_close((outputs[i], after.member(i)), model.member(i).apply(X, training=True))


def test_a_shared_leaf_gets_the_sum_of_its_gradients():
    def score(mapper, scale):
        return mapper([net | {"scale": scale} for net in NETS]).sum()

    def scaled(net):
        return forward(net, X * net["scale"])

    def mapped(nets):
        return ab.map(scaled, ab.Members(nets, shared=lambda path: "scale" in path))

    with poisoned():
        assert ab.explain(score, mapped, X[0])[0].programs == 1
        actual = jax.grad(score, 1)(mapped, X[0])
    assert_close(actual, jax.grad(score, 1)(lambda nets: loop(scaled, nets), X[0]))


def test_returned_members_have_their_own_shapes():
    def shrunk(model):
        return jax.tree.map(lambda x: x / x.size, model)

    models = [nn.Dense(n).init(X, n) for n in (3, 5, 4, 5)]
    with poisoned():
        assert ab.explain(ab.map, shrunk, models)[0].programs == 1
        assert_close(list(ab.map(shrunk, models)), list(map(shrunk, models)))


def test_on_a_mesh():
    assert_packed_like_the_loop(forward, NETS, mesh=jax.sharding.Mesh(devices(2), ["members"]))


def test_a_budget_holds_and_wins_over_packing():
    def wide(net):
        return jnp.sin(jnp.outer(net["b"], net["b"])).sum(0) @ net["v"]

    nets = [mlp(0, 300), mlp(1, 20), mlp(2, 21), mlp(3, 22)]
    with poisoned():
        (plan,) = ab.explain(lambda: ab.map(wide, nets, memory="1MiB"))
        assert_close(ab.map(wide, nets, memory="1MiB"), loop(wide, nets), 1e-3)
    assert plan.bytes <= 1 << 20


def test_a_member_that_is_not_finite_harms_no_other():
    nets = [NETS[0], jax.tree.map(lambda x: x * np.nan, NETS[1]), NETS[2]]
    assert_packed_like_the_loop(forward, nets)
    assert np.isnan(ab.map(forward, nets)).all(axis=(1, 2)).tolist() == [False, True, False]


def test_a_member_that_raises_alone_raises_as_it_would_unpacked():
    nets, messages = [*NETS, NETS[0] | {"v": normal(0, 5, 2)}], []
    for pack in (True, False):
        with pytest.raises(TypeError) as caught:
            ab.map(forward, nets, pack=pack)
        messages.append([str(caught.value), *getattr(caught.value, "__notes__", [])])
    assert messages[0] == messages[1]
    assert "member 4" in " ".join(messages[0])


def test_padding_is_not_taken_for_a_nan_of_the_users():
    def logs(net):
        return jnp.log(net["b"] ** 2).sum() + (net["b"] / net["b"]).sum()

    with jax.debug_nans(True):
        assert_close(ab.map(logs, NETS), loop(logs, NETS))


def test_the_program_does_not_grow_with_the_kinds():
    def products(count, **options):
        nets = [mlp(0, width) for width in range(2, 2 + count)]
        found = equations(lambda nets: ab.map(forward, nets, **options), nets)
        return sum(eqn.primitive.name == "dot_general" for eqn in found)

    assert products(3) == products(12) == 2
    assert products(12, pack=False) == 24


def test_a_second_call_compiles_nothing():
    members = ab.Members(NETS)
    ab.map(forward, members)
    with compilations() as seen:
        ab.map(forward, members)
    assert not seen


@pytest.mark.parametrize(
    ("fn", "options", "cause"),
    [
        (forward, {"pack": False}, "packing is off"),
        (
            lambda net: jnp.sort(net["b"])[0],
            {},
            r"differs in `sort` of (float32[7]) and of (float32[4])",
        ),
        (
            lambda net: jnp.fft.fft(net["b"])[0],
            {},
            "member 1 is unlike member 0, since no rule packs `fft`",
        ),
        (lambda net: jax.debug.callback(id, net["b"]) or 0, {}, "has effects"),
    ],
)
def test_explain_says_what_kept_kinds_apart(fn, options, cause):
    plans = ab.explain(lambda: ab.map(fn, NETS, **options))
    assert plans[0].programs == 3
    assert cause in plans[0].apart
    assert cause in str(plans)
    assert_close(ab.map(fn, NETS, **options), loop(fn, NETS))


def test_a_large_kind_is_not_packed_with_many_small_ones():
    def square(w):
        return (jnp.tanh(w @ w) @ w).sum()

    types = [jax.ShapeDtypeStruct((n, n), np.float32) for n in (8, 9, 10, 11, 1000)]
    (plan,) = ab.explain(lambda weights: ab.map(square, weights), types)
    assert (plan.programs, plan.apart) == (2, "padding would cost more than compiling")


@pytest.mark.parametrize("steps", [[2, 3, 4, 5000], [5000, 2, 3, 4]])
def test_nor_is_a_long_loop(steps):
    def relaxed(steps, w):
        return jax.lax.scan(lambda h, _: (jnp.tanh(h @ w), None), w, length=int(steps))[0]

    (plan,) = ab.explain(ab.map, relaxed, list(map(str, steps)), normal(0, 4, 64, 64))
    assert plan.programs == 2


def test_a_batched_while_loop_runs_inside_a_pack():
    def halved(x):
        return jax.lax.while_loop(lambda x: x > 0.1, lambda x: x / 2, x)

    def settled(net):
        return jax.vmap(halved)(forward(net)[:, 0] ** 2)

    assert_close(ab.map(settled, NETS), loop(settled, NETS))


def test_pack_must_be_a_flag():
    with pytest.raises(TypeError, match="`pack`"):
        ab.map(forward, NETS, pack="no")
