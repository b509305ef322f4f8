"""What a search shows, and the blend that it gives."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import abreast as ab
from abreast import nn
from abreast.searching._blend_file import _decoded, _encoded
from abreast.searching._folds import Fold
from abreast.searching._held_out import HeldOut
from abreast.searching.configs._configs import checked_configs
from tests.helpers import assert_close
from tests.searching.problem import CONFIGS, X, Y, error, found, line, make, predict, search

slow = pytest.mark.slow
ROOT = Path(__file__).parents[2]


@slow
def test_the_table_the_frame_and_the_notebook_have_a_row_for_each_config():
    heading, best, more = found().table(1).splitlines()
    assert heading.split() == [
        "config",
        *CONFIGS[0],
        "error",
        "spread",
        "seed_spread",
        "epochs",
        "status",
    ]
    assert best.startswith(f"{found().ranking[0]} ") and f"{found().scores.min():.4g}" in best
    assert more == "... and 2 more" and repr(found()) == found().table()
    assert found()._repr_html_().count("<tr>") == 4
    frame = found().to_frame()
    assert frame.width.tolist() == [4, 7, 4] and frame.epochs.tolist() == [2, 2, 2]
    assert frame.score.tolist() == frame.error.tolist() == found().scores.tolist()
    assert frame.sort_values("place").index.tolist() == found().ranking
    assert pickle.loads(pickle.dumps(found())).table() == found().table()


@slow
def test_entries_are_escaped_and_keep_their_names():
    result = search(
        [{"score": "<b>"}],
        lambda key, score: make(key, width=2),
        optimizer=optax.sgd(0.1),
        epochs=1,
        folds=2,
    )
    assert "&lt;b&gt;" in result._repr_html_() and result.to_frame().score[0] == "<b>"
    assert result.to_frame()["search.score"][0] == result.scores[0]
    with pytest.raises(ValueError, match="no entry differs"):
        result.plot()
    with pytest.raises(ValueError, match="Give `search` a `predict"):
        result.out_of_fold(0)


@slow
def test_the_plot_has_the_score_against_each_entry(tmp_path):
    figure = found().plot(tmp_path / "new" / "scores.png")
    assert [axes.get_xlabel() for axes in figure.axes] == list(CONFIGS[0])
    points = {tuple(xy) for bars in figure.axes[0].containers for xy in bars[0].get_xydata()}
    assert points == set(zip([4, 7, 4], found().scores, strict=True))
    assert [text.get_text() for text in figure.axes[1].get_xticklabels()] == ["relu", "tanh"]
    for picture in (tmp_path / "new" / "scores.png").read_bytes(), figure._repr_png_():
        assert picture.startswith(b"\x89PNG")


@slow
def test_reports_keep_unlike_entries_apart_and_as_they_were(tmp_path):
    configs = [
        {"decay": 0.99999, "limit": None, "a\nb": "$_$"},
        {"decay": 0.999999, "limit": 2, "a\nb": "$x$", "depth": 3},
        {"decay": 1.0, "a\nb": ""},
    ]
    result = search(
        pd.DataFrame(configs, dtype=object),
        lambda key, **_: make(key, width=2),
        optimizer=optax.sgd(0.0),
        epochs=1,
        folds=2,
    )
    assert repr(result.configs) == repr(configs)
    assert repr(checked_configs(result.to_frame().iloc[:, :4], {})) == repr(configs)
    heading, *lines = (line.split() for line in result.table().splitlines())
    assert heading[:4] == ["config", "decay", "limit", r"a\nb"]
    shown = sorted(line[:3] for line in lines)
    assert shown == [["0", "0.99999", "None"], ["1", "0.999999", "2"], ["2", "1", "''"]]
    ticks = [
        [t.get_text() for t in a.get_xticklabels()] for a in result.plot(tmp_path / "a.png").axes
    ]
    assert ticks[:2] == [["0.99999", "0.999999", "1"], ["2", "(not given)", "None"]]


@slow
@pytest.mark.parametrize("config", [3, "width", {"width": 9}, True])
def test_a_config_that_is_not_there_is_refused(config):
    with pytest.raises((IndexError, TypeError, ValueError), match="`config`"):
        found().out_of_fold(config)


@given(st.integers(1, 6), st.integers(1, 8), st.integers(0, 999))
def test_greedy_picks_and_their_cross_fitted_score_are_those_of_a_loop(configs, size, seed):
    outputs = np.random.default_rng(seed).standard_normal((configs, 2, 3, 5))  # folds, seeds, rows

    def score(picks, folds):
        return np.mean(outputs[picks].mean((0, 2))[folds] ** 2)

    def picked(folds):
        picks = []
        for _ in range(size):
            picks.append(min(range(configs), key=lambda config: score([*picks, config], folds)))
        return min((picks[: n + 1] for n in range(size)), key=lambda start: score(start, folds))

    folds = [Fold(None, np.arange(5)), Fold(None, np.arange(5, 10))]
    held_out = HeldOut([list(map(list, each)) for each in outputs], [None] * 2, folds, 10)
    actual, reached = held_out.greedy_picks(range(configs), size, lambda p: np.mean(p.outputs**2))
    assert_close(score(actual, [0, 1]), score(picked([0, 1]), [0, 1]))
    assert_close(reached, (score(picked([0]), [1]) + score(picked([1]), [0])) / 2)


ROWS = np.arange(200)
HALVES = [Fold(None, ROWS[:100]), Fold(None, ROWS[100:])]


@pytest.mark.parametrize(
    "folds",
    [None, HALVES, HALVES + HALVES[::-1], [Fold(None, rows) for rows in ROWS.reshape(-1, 20)]],
    ids=["validation", "two", "repeated", "ten"],
)
def test_the_score_of_a_blend_of_guesses_is_that_of_a_guess(folds):
    rng = np.random.default_rng(0)
    labels, guesses = ROWS % 2 == 0, rng.standard_normal((24, 200))
    parts = [fold.held_out for fold in folds] if folds else [ROWS]

    def badness(predictions):
        outputs, rows = predictions
        assert len(rows) == len(parts[0])
        return -np.mean(outputs[labels[rows], None] > outputs[~labels[rows]])  # the AUC

    def blend(guesses):
        outputs = [[[guess[rows]] for rows in parts] for guess in guesses]
        return HeldOut(outputs, parts, folds, 200).greedy_picks(range(24), 6, badness)

    picks, reached = blend(guesses)
    own = np.mean([badness((guesses[picks].mean(0)[rows], rows)) for rows in parts])
    assert abs(reached + 0.5) < 0.1 < abs(own + 0.5)  # the AUC of a guess has a deviation of 0.04
    guesses[7] = labels
    assert blend(guesses) == ([7], -1)


@pytest.mark.parametrize("folds", [None, [Fold(None, ROWS[:1]), Fold(None, ROWS[1:2])]])
def test_one_held_out_example_is_enough_for_a_score(folds):
    count = len(folds) if folds else 1
    held_out = HeldOut([[[np.full(1, x)]] * count for x in (1.0, 3.0)], [None] * count, folds, 2)
    assert held_out.greedy_picks([1, 0], 2, lambda p: p.outputs.sum()) == ([0], 1)


def offsets(starts, **options):
    """A search whose members stay where they start, and are judged by their distance from 0."""
    metrics = {"closeness": lambda outputs, data: -abs(outputs.mean())}
    options = {"predict": lambda member, batch: member["w"] + batch, **options}
    return line(
        starts,
        [0.0] * len(starts),
        epochs=1,
        metrics=metrics,
        monitor="closeness",
        mode="max",
        **options,
    )


@slow
def test_a_blend_weighs_configs_by_their_picks():
    result = offsets([5, 1, -2])
    blend = result.ensemble()
    assert [member["w"] for member in blend.members] == [1, 1, -2, -2]
    assert [config["start"] for config in blend.configs] == [1, 1, -2, -2]
    assert_close((blend.weights, blend.score), (np.array([2, 2, 1, 1]) / 6, 0))
    assert_close((blend.predict(Y), blend.spread(Y)), (Y, np.full(23, 2**0.5)))
    assert (result.ensemble(1).score, result.ensemble(2).score) == (-1, -0.5)


@slow
def test_labels_are_kept_out_of_fold_but_never_averaged():
    result = offsets([1, 3], predict=lambda member, batch: (member["w"] + batch).astype(int))
    assert result.out_of_fold(1).tolist() == [3] * 4
    with pytest.raises(TypeError, match="a mean of labels"):
        result.ensemble()


@slow
def test_a_blend_predicts_as_a_loop_and_exports_for_any_batch_size():
    blend = found().ensemble(64)
    assert len({config["width"] for config in blend.configs}) == 2
    each = np.array([predict(member, (X,)) for member in blend.members])
    mean = np.average(each, 0, blend.weights)
    spread = np.average((each - mean) ** 2, 0, blend.weights) ** 0.5
    assert_close((blend.predict((X, None)), blend.spread((X, None))), (mean, spread))

    inputs = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 3"), np.float32)
    exported = jax.export.export(jax.jit(lambda x: blend.predict((x, None))))(inputs)
    assert_close([exported.call(X[:n]) for n in (1, 23)], [mean[:1], mean])


@slow
def test_a_fresh_process_loads_a_blend_with_only_make_and_predict(tmp_path):
    blend = found().ensemble()
    blend.save(tmp_path / "blend")
    code = f"""
import json, abreast as ab
from tests.searching.problem import X, make, predict
blend = ab.Blend.load({str(tmp_path / "blend")!r}, make, predict)
outputs = blend.predict((X,))
print(json.dumps([outputs.tolist(), blend.weights.tolist(), blend.score, blend.configs]))
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, check=True)
    outputs, *rest = json.loads(done.stdout)
    assert_close(np.array(outputs), blend.predict((X,)))
    assert rest == [blend.weights.tolist(), blend.score, blend.configs]


def make_line(key, *, start):
    return {"w": np.float32(start)}


def test_a_blend_of_version_1_opens():
    """The file was written by `offsets([5, 1, -2]).ensemble()`. It is never regenerated."""
    path = Path(__file__).with_name("blend_1.safetensors")
    blend = ab.Blend.load(path, lambda key, start: make_line(key, start=0), lambda m, x: m["w"] * x)
    assert blend.configs == [{"start": n, "learning_rate": 0.0} for n in (1, 1, -2, -2)]
    assert_close((blend.predict(np.ones(1)), blend.spread(np.ones(1))), (np.zeros(1), np.sqrt([2])))


@slow
def test_layers_with_tuples_in_their_configs_are_rebuilt_and_classes_are_refused(tmp_path):
    def make_net(key, *, widths, activation):
        assert isinstance(widths, tuple)
        layer = nn.Tanh if activation == "tanh" else activation
        return nn.Serial([[nn.Dense(n), nn.BatchNorm(), layer()] for n in widths]).init(X, key)

    def net_loss(model, batch, key):
        outputs, model = model.apply(batch[0], key, training=True)
        return jnp.mean((outputs.sum(1) - batch[1]) ** 2), model

    def net_predict(model, batch):
        return model(batch[0]).sum(1)

    configs = [{"widths": (3, 2), "activation": nn.Tanh, "method": optax.sgd}]
    options = {"predict": net_predict, "metrics": {"error": error}, "monitor": "error"}
    functions = make_net, net_loss, lambda method: method(0.1)
    blend = search(configs, *functions, epochs=1, validation=(X, Y), **options).ensemble()
    with pytest.raises(TypeError, match="'activation', but a file cannot hold its value Tanh"):
        blend.save(tmp_path / "blend")
    assert not list(tmp_path.iterdir())
    blend.configs[0]["activation"] = "tanh"
    blend.save(tmp_path / "blend")
    loaded = ab.Blend.load(tmp_path / "blend", make_net, net_predict)
    assert loaded.configs == [{"widths": (3, 2), "activation": "tanh", "method": "sgd"}]
    assert_close(loaded.predict((X,)), net_predict(blend.members[0], (X,)))
    with pytest.raises(ValueError, match="`make` must build each member as it did"):
        ab.Blend.load(tmp_path / "blend", lambda key, **_: nn.Dense(9).init(X, key), net_predict)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"w": np.ones(2)}, "does not hold a Blend"),
        ({"blend": "{"}, "is damaged"),
        ({"blend": '{"version": 1, "configs": 3}'}, "is damaged"),
        ({"blend": '{"version": 2}'}, "version 2.*Upgrade"),
    ],
)
def test_other_files_are_refused_by_name(tmp_path, value, message):
    ab.save(tmp_path / "other", value)
    with pytest.raises(ValueError, match=f"other.*{message}"):
        ab.Blend.load(tmp_path / "other", make, predict)


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text()


@given(st.recursive(SCALARS, lambda x: st.lists(x) | st.tuples(x, x) | st.dictionaries(SCALARS, x)))
def test_plain_values_come_back_as_they_were(value):
    assert repr(_decoded(json.loads(json.dumps(_encoded(value))))) == repr(value)


@pytest.mark.slow
def test_with_folds_and_seeds_the_table_and_the_curves_show_the_spread_over_seeds():
    by_seed = found().run.history["error"].reshape(2, 3, 2, 2).mean(2)
    assert_close(found().to_frame()["seed_spread"].to_numpy(), by_seed[-1].std(1))
    assert "seed_spread" in found().table()
    (axes,) = found().plot_curves().axes
    assert_close(axes.lines[0].get_ydata(), by_seed[:, found().ranking[0]].mean(1))
