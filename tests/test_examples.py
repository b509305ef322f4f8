"""The demo and the examples, run as a user runs them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

from examples import dqn, housing, own_model
from examples.deep_ensembles import read_table
from tests.helpers import assert_close

ROOT = Path(__file__).parent.parent


def run(*arguments, cwd=ROOT):
    env = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}  # conftest's
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.extended
def test_ppo_learns_and_writes_its_figure(tmp_path):
    output = run(ROOT / "examples/ppo.py", "--updates=12", "--checkpoint=run", cwd=tmp_path)
    assert (tmp_path / "ppo_returns.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "run/abreast_run.json").exists()
    best = float(re.search(r"best mean return ([\d.]+)", output)[1])
    assert best > 100  # a random policy lasts about 22 steps


@pytest.mark.extended
def test_dqn_learns_and_writes_its_figure(tmp_path):
    output = run(ROOT / "examples/dqn.py", "--steps", "2500", cwd=tmp_path)
    assert float(re.search(r"best mean return ([\d.]+)", output)[1]) > 100
    assert (tmp_path / "dqn_returns.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_dqn_replaces_its_oldest_rows_and_reports_only_episodes_that_ended():
    rows, step = dqn.CARTS + 3, jax.jit(dqn.step)
    state, seen = dqn.make(jax.random.key(0), rows=rows), []
    for number in range(3):  # no pole falls so soon
        seen += state["world"]["carts"].tolist()
        state, report = step(state, jax.random.key(number), learning_rate=1e-3)
        assert np.isnan(report["return"])
    assert_close(state["buffer"]["carts"], np.roll(np.float32(seen[-rows:]), len(seen), axis=0))
    state["world"]["age"] = state["world"]["age"].at[0].set(499)
    assert step(state, jax.random.key(3), learning_rate=1e-3)[1]["return"] == 500


@pytest.mark.extended
def test_deep_ensembles_reach_the_noise_floor(tmp_path):
    generator = np.random.default_rng(0)
    x = generator.standard_normal((400, 3))
    y = 10 * np.abs(x[:, 0]) + x[:, 1] + generator.standard_normal(400)
    np.savetxt(tmp_path / "table.txt", np.column_stack([x, np.ones(400), y]))
    output = run("examples/deep_ensembles.py", tmp_path / "table.txt")
    assert 0.8 < float(re.search(r"RMSE ([\d.]+)", output)[1]) < 1.3


@pytest.mark.parametrize(
    ("header", "row", "encoding", "options"),
    [
        ("", "2251.5 \t-2\n\n", "utf-8", {}),
        ("a,b\r\n", '"2251.5","-2"\r\n', "utf-8-sig", {"separator": ",", "skip": 1}),
        ("", '"2,251.5",-2\n', "utf-8", {"separator": ",", "thousands": ","}),
        (
            "A title\na;b\n",
            "2251,5;-2\n",
            "utf-16",
            {"separator": ";", "decimal": ",", "skip": 2, "encoding": "utf-16"},
        ),
    ],
)
def test_tables_are_read_as_people_save_them(tmp_path, header, row, encoding, options):
    (tmp_path / "t").write_bytes((header + row * 10).encode(encoding))
    assert read_table(tmp_path / "t", **options).tolist() == [[2251.5, -2]] * 10


@pytest.mark.parametrize("cell", ["?", "nan", "#N/A", "", '"2,251.1"', "1e99"])
def test_a_bad_cell_is_named(tmp_path, cell):
    (tmp_path / "t").write_text("1,2\n" * 10 + f"1,{cell}")
    with pytest.raises(ValueError, match="row 11, column 2"):
        read_table(tmp_path / "t", ",")


def test_a_long_row_is_named(tmp_path):
    (tmp_path / "t").write_text("1 2\n" * 10 + "1 2 3")
    with pytest.raises(ValueError, match="line 11"):
        read_table(tmp_path / "t")


def made_up_housing(rows):
    """Values follow the income alone, and have a deviation of 58,000."""
    numbers = np.random.default_rng(0).uniform(1, 5, (rows, 2)).round(3)
    table = pd.DataFrame(numbers, columns=["longitude", "median_income"])
    values = (50_000 * table.median_income).round().astype(int)
    return table.assign(ocean_proximity="NEAR BAY", median_house_value=values)


def run_main(example, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [example.__file__, *map(str, arguments)])
    example.main()


@pytest.mark.extended
def test_housing_learns_from_made_up_rows(tmp_path, monkeypatch, capsys):
    made_up_housing(200).to_csv(path := tmp_path / "housing.csv", index=False)
    path.write_text(path.read_text() + ",,,\n")
    run_main(housing, monkeypatch, path, "--configs=1")
    assert float(capsys.readouterr().out.split()[-1]) < 10_000


@pytest.mark.parametrize(
    ("flags", "message"), [((), "See --separator"), (("--separator=;",), "See --decimal")]
)
def test_housing_names_the_cause_if_it_would_misread(tmp_path, monkeypatch, capsys, flags, message):
    made_up_housing(50).to_csv(path := tmp_path / "housing.csv", sep=";", decimal=",", index=False)
    with pytest.raises(SystemExit):
        run_main(housing, monkeypatch, path, *flags)
    assert message in capsys.readouterr().err


@pytest.mark.extended
def test_a_hand_made_model_beats_the_mean(monkeypatch, capsys):
    run_main(own_model, monkeypatch, "--configs=2")
    assert float(capsys.readouterr().out.split()[-1]) < 0.8  # the mean has 0.93


@pytest.mark.extended
def test_optunas_later_rounds_compile_nothing_and_log_each_trial(tmp_path):
    output = run("examples/optuna_rounds.py", "--rounds=2", "--epochs=3", "--logdir", tmp_path)
    first, second = map(int, re.findall(r"(\d+) compiles", output))
    assert first > second == 0
    (events,) = tmp_path.iterdir()
    assert events.read_bytes().count(b"validation/trial_23") == 3


@pytest.mark.extended
@pytest.mark.parametrize(
    ("command", "label", "low", "high"),
    [
        ("modular_rnn.py --modules 3 --epochs 12", "recall", 0.9, 1),
        ("population.py", "median error", 0, 0.06),
        ("critics.py --critics 4", "largest error", 0, 0.02),
    ],
)
def test_examples_learn(command, label, low, high):
    output = run(*f"examples/{command}".split())
    assert low <= float(re.search(label + r" ([\d.]+)", output)[1]) <= high


@pytest.mark.extended
def test_the_best_adapter_of_the_sweep_writes_what_the_bare_model_cannot(tmp_path):
    flags = "--ranks=8", "--rates=3e-3", "--steps=24", "--out", tmp_path
    output = run("examples/lora_adapters.py", *flags)
    best, bare = map(int, re.findall(r"exact match (\d+)%", output))
    assert best > 25 and bare < 5
    assert json.loads((tmp_path / "adapter_config.json").read_text())["lora_dropout"] == 0.05


@pytest.mark.extended
def test_the_report_on_a_device_needs_no_extra(tmp_path):
    extras = ["equinox", "flax", "haiku", "huggingface_hub", "matplotlib", "orbax"]
    extras += ["pandas", "sklearn"]
    code = (
        f"import runpy, sys; sys.path.insert(0, {str(ROOT)!r}); "
        "runpy.run_module('benchmarks', run_name='__main__'); "
        f"assert not sys.modules.keys() & {extras}"
    )
    run("-c", code, "accelerator", cwd=tmp_path)
    report = (tmp_path / "abreast-report.txt").read_text()
    assert report.count("it is within") == 12 and "Nothing that ran has failed" in report
    assert all(part in report for part in ("lax.map", "by hand", "Zipf", "packed", "measured"))
