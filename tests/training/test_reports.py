"""A run's table, figure and DataFrame."""

import numpy as np

import abreast as ab


def iterate(step, members=2, **options):
    return ab.iterate(step, [np.float32(0)] * members, progress=False, **options)


def test_a_plot_draws_names_as_text_and_powers_of_ten_as_formulas(tmp_path):
    def step(state, key, **hyper):
        return state + 1, {"usd_$_to_$": state, "loss": 10**state}

    run = iterate(step, steps=4, hyper={"_$_a_$": [0.99999, 0.999999]})
    first, second = run.plot(tmp_path / "run.png").axes
    assert first.get_ylabel() == "usd_$_to_$"
    assert not first.yaxis.label.get_parse_math()
    assert all(label.get_parse_math() for label in second.get_yticklabels())
