"""Many adapters on one backbone: stored, trained and mixed."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

import abreast as ab
from abreast import nn
from abreast.models import load_llama, load_peft, next_token_loss
from tests.helpers import assert_close, devices, equations, normal
from tests.models.make_reference import IDS, MASK, with_random_adapters
from tests.models.tiny_models import TINY, edited, tiny

TEXT = np.random.default_rng(1).integers(0, 40, (16, 8))


def is_backbone(path):
    return "lora_" not in path


def adapted(base, rank, alpha=None, rng=0):
    return nn.add_lora(base, rank, lambda p: p.endswith(("query", "down")), alpha=alpha, rng=rng)


def loss(model, ids, key):
    return next_token_loss(model, ids, ids > 0)


def backbone_bytes(tree):
    pairs = jax.tree.leaves_with_path(tree)
    return sum(x.nbytes for path, x in pairs if is_backbone(jax.tree_util.keystr(path)))


def trained_alone(model, rate, ids, steps):
    own = {path: w for path, w in model.weights.items() if not is_backbone(path)}

    def plain(own):
        logits = model.replace(weights=model.weights | own)((ids, ids > 0))[:, :-1]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:])
        return losses.mean(where=(ids[:, 1:] > 0) & (ids[:, :-1] > 0))

    gradient = jax.jit(jax.grad(plain))
    for _ in range(steps):
        own = jax.tree.map(lambda w, slope: w - rate * slope, own, gradient(own))
    return model.replace(weights=model.weights | own)


@pytest.mark.slow
@pytest.mark.parametrize("memory", [None, pytest.param("16KiB", marks=pytest.mark.extended)])
def test_unlike_adapters_train_as_one_pack_beside_the_bare_model(memory):
    base, rates = load_llama(TINY / "tied", memory=memory), [0.0, 0.5, 0.2, 0.3]
    models = [base, adapted(base, 1), adapted(base, 2, 5.0), adapted(base, 5, 2.0, 1)]
    rows, members = np.arange(16).reshape(4, 4), ab.Members(models, is_backbone)
    hyper = {"learning_rate": rates}
    run = ab.fit(members, loss, optax.sgd, TEXT, epochs=3, rows=rows, hyper=hyper, progress=False)
    assert run.plan.programs == 2  # the bare model has its own
    assert backbone_bytes(run.members) == backbone_bytes(base)
    assert_close(run.members[0], base, 0)
    assert_close(run.history["loss"][:, 0], np.full(3, jax.jit(loss)(base, TEXT[:4], None)))
    for i in 1, 3:
        assert_close(run.members[i], trained_alone(models[i], rates[i], TEXT[rows[i]], 3), 1e-4)


@pytest.mark.extended
def test_a_search_and_its_blend_hold_one_backbone(tmp_path):
    def make(key, rank):
        return adapted(base, rank, 4.0, key) if rank else base

    def predict(model, ids):
        return model((ids, None))[:, -2]

    base, configs = tiny("tied"), [{"rank": r, "learning_rate": 0.1 * r} for r in (0, 2, 3)]
    metrics = {"error": lambda y, ids: -jax.nn.log_softmax(y)[np.arange(len(y)), ids[:, -1]].mean()}
    given = {"predict": predict, "metrics": metrics, "monitor": "error", "mode": "min"}
    given |= {"epochs": 2, "validation": TEXT[:4], "shared": is_backbone, "progress": False}
    found = ab.search(make, loss, optax.sgd, TEXT[:4], configs, seeds=2, **given)
    assert found.run.plan.programs == 2
    assert backbone_bytes(found.run.members) == backbone_bytes(base)
    first = make(jax.random.fold_in(jax.random.key(0), 1), 3)
    assert_close(found.members_of(2)[1], trained_alone(first, 0.3, TEXT[:4], 2), 1e-4)
    blend = found.ensemble()
    blend.save(tmp_path / "blend")
    loaded = ab.Blend.load(tmp_path / "blend", make, predict)
    assert backbone_bytes(loaded.members) == backbone_bytes(base)
    assert_close(loaded.members, blend.members, 0)


def test_equal_copies_of_a_frozen_backbone_are_a_warning(monkeypatch, recwarn):
    def train(*bases):
        members = [
            {"base": np.full(4, base), "lora_w": np.ones(2 + i)} for i, base in enumerate(bases)
        ]
        given = {"epochs": 0, "trainable": lambda path: "lora" in path, "progress": False}
        ab.fit(members, lambda m, x, key: m["lora_w"].sum(), optax.sgd(1), np.ones(4), **given)

    monkeypatch.setattr("abreast.checks._weights._WORTH_SHARING", 16)
    train(1.0, 2.0)
    train(1.0)
    assert not recwarn
    with pytest.warns(RuntimeWarning, match=r"32 B that never trains.*\['base'\].*`shared=`"):
        train(1.0, 1.0)


def test_a_search_refuses_to_share_what_differs():
    with pytest.raises(ValueError, match="config 1 and an earlier one differ"):
        ab.search(
            lambda key, size: {"base": np.full(2, size), "lora_w": np.ones(2)},
            lambda member, x, key: member["lora_w"] @ member["base"],
            optax.sgd(1),
            np.ones(4),
            [{"size": 1.0}, {"size": 2.0}],
            epochs=1,
            folds=2,
            shared=is_backbone,
        )


@pytest.mark.extended
def test_the_budget_of_a_fit_counts_the_logits(tmp_path):
    def widened(tensors):
        return {n: np.tile(x, (200, 1)) if "embed" in n else x for n, x in tensors.items()}

    base = load_llama(edited("tied", tmp_path, widened, vocab_size=8000))
    members = ab.Members([adapted(base, rank) for rank in (2, 3, 4, 5)], is_backbone)
    logits = len(TEXT) * 7 * 8000 * 4

    def train(memory):
        return ab.fit(members, loss, optax.sgd(1), TEXT, epochs=1, memory=memory, progress=False)

    plan = train(4 * logits).plan
    assert logits <= plan.bytes <= 4 * logits and plan.programs == 1
    with pytest.raises(ValueError, match="one member needs"):
        train(logits // 2)


def test_the_bare_model_costs_no_second_copy(tmp_path):
    base = tiny("llama3")
    models = [adapted(base, 2), base, nn.add_lora(base, 3)]
    members = ab.Members(models, is_backbone)
    ab.save(tmp_path / "f", members)
    loaded = ab.load(tmp_path / "f", jax.tree.map(jnp.zeros_like, members))
    added = ab.Members([base], is_backbone) + models
    reloaded = loaded[[0, 2]] + [jax.device_get(base)]
    on_host = ab.Members(jax.device_get(models), is_backbone)
    for each in members, members[::-1], added, loaded, reloaded, on_host, load_file(tmp_path / "f"):
        assert backbone_bytes(each) == backbone_bytes(base)
    assert_close(loaded, members, 0)
    assert_close(list(members), models, 0)
    assert_close(ab.map(lambda model: model, members), members, 0)


def test_a_bare_model_with_weights_of_its_own_keeps_them(tmp_path):
    base = nn.Dense(2, use_bias=False).init(np.ones(3))
    models = [jax.tree.map(jnp.negative, base), nn.add_lora(base, 1)]
    ab.save(tmp_path / "f", ab.Members(models, is_backbone))
    assert_close(
        list(ab.load(tmp_path / "f", ab.Members([base, models[1]], is_backbone))), models, 0
    )


@pytest.mark.slow
def test_packs_on_a_mesh_hold_one_backbone():
    base, mesh = nn.Dense(2).init(np.ones(3)), jax.sharding.Mesh(devices(2), "members")
    members = ab.Members([base, nn.add_lora(base, 1)], is_backbone)
    setup = {"epochs": 1, "mesh": mesh, "progress": False}
    run = ab.fit(members, lambda m, x, key: m(x).sum(), optax.sgd(1), np.ones((2, 3)), **setup)
    groups = run._paused("test")[0].job.groups
    one, other = (set(map(id, group.shared.values())) for group in groups)
    assert one == other


def mixed_models(name):
    base = tiny(name)
    folder = {"llama3": "uneven", "bert": "encoder"}[name]
    ours = with_random_adapters(base, 0.2)
    return [ours, base, load_peft(base, TINY / folder), with_random_adapters(base, 0.5)]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama3", "bert"])
def test_a_mixed_batch_runs_each_product_of_the_backbone_once(name):
    models, index = mixed_models(name), np.array([3, 1, 2, 0, 2])
    members, batch = ab.Members(models, is_backbone), (IDS[index % 3], MASK[index % 3])
    each = list(map(jax.jit(lambda model: model(batch)), models))
    expected = np.stack([each[k][i] for i, k in enumerate(index)])
    assert_close(jax.jit(nn.mix_lora)(members, index, batch), expected, 1e-4)

    def backbone_products(fn, *args):
        products = [eqn for eqn in equations(fn, *args) if eqn.primitive.name == "dot_general"]
        matrices = [(e.invars[0].aval.size, e.invars[1].aval.shape) for e in products]
        return sorted((size, shape) for size, shape in matrices if len(shape) == 2)

    once = backbone_products(lambda model: model(batch), tiny(name))
    assert len(once) >= 6 and backbone_products(nn.mix_lora, members, index, batch) == once


@pytest.mark.slow
@settings(max_examples=4)
@given(
    st.lists(
        st.tuples(st.integers(0, 3), st.sampled_from(["0", "2", "02"])), min_size=1, max_size=4
    ),
    st.data(),
)
def test_mixing_gives_the_values_and_gradients_of_a_loop(adapters, data):
    x = normal(0, 5, 3)
    base = nn.Serial(nn.Dense(4), nn.BatchNorm(), nn.Dense(2, use_bias=False)).init(x)

    def make(seed, rank, where):
        model = nn.add_lora(base, rank, where.__contains__, alpha=seed + 1) if rank else base
        own = {p: normal(seed, *w.shape) for p, w in model.weights.items() if not is_backbone(p)}
        return model.replace(weights=model.weights | own)

    members = ab.Members([make(i, *each) for i, each in enumerate(adapters)], is_backbone)
    index = data.draw(st.lists(st.integers(0, len(members) - 1), min_size=5, max_size=5))
    ours, theirs = (
        jax.jit(jax.value_and_grad(lambda members, f=f: jnp.sin(f(members)).sum()))(members)
        for f in (
            lambda members: nn.mix_lora(members, index, x),
            lambda members: jnp.stack([members[k](x[i]) for i, k in enumerate(index)]),
        )
    )
    assert_close(ours, theirs, 1e-4)


def test_bad_mixes():
    x = np.ones((3, 2), np.float32)
    base = nn.Dense(2).init(x)
    models = [base, nn.add_lora(base, 1)]
    for adapters, index, message in [
        (models, [0, 2, 1], r"index\[1\] is 2, but there are 2 adapters"),
        (models, [0, 1], "`index` has 2 examples"),
        (models, [[0]] * 3, "one integer for each"),
        (ab.Members(models), [0] * 3, "share no weights"),
        ([nn.Dense(2).init(x, 1), models[1]], [0] * 3, "members 0 and 1 differ"),
        ([base, nn.Serial(nn.Dense(2)).init(x)], [0] * 3, "Member 1 .* another backbone"),
        ([nn.add_lora(models[1], 1)], [0] * 3, "not over a plain Dense"),
        ([{"w": x}], [0] * 3, "must be an nn.Model"),
    ]:
        with pytest.raises((TypeError, ValueError, IndexError), match=message):
            nn.mix_lora(adapters, index, x)
    y = jax.jit(lambda index: nn.mix_lora(models, index, x))(np.array([1, 2, -1]))
    assert np.isnan(y).all(1).tolist() == [False, True, True]
