"""How each type of column reaches the networks, and which tables are refused."""

import datetime
import decimal
import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm, rankdata

from abreast.tabular import TabularClassifier, TabularRegressor
from abreast.tabular._arguments import as_table
from abreast.tabular._encoder import Encoder
from abreast.tabular._folds import folds_for
from abreast.tabular._objective import Objective
from tests.helpers import assert_close
from tests.tabular.tables import table, target


def encoded(cells, fitted_on=None):
    encoder = Encoder.fit(pd.DataFrame({"c": cells if fitted_on is None else fitted_on}))
    return encoder.transform(pd.DataFrame({"c": cells}))


@given(st.lists(st.integers(-1000, 1000), min_size=3, max_size=40, unique=True))
def test_numbers_become_normal_scores_and_clipped_standard_scores(values):
    scores, scaled, _ = encoded(values)
    ranks = norm.ppf(np.clip((rankdata(values) - 1) / (len(values) - 1), 1e-3, 1 - 1e-3))
    standard = (np.array(values) - np.mean(values)) / np.std(values)
    assert_close(scores[:, 0], (ranks - ranks.mean()) / ranks.std(), 1e-3)
    assert_close(scaled[:, 0], standard / np.sqrt(1 + standard**2 / 9), 1e-5)


@given(st.lists(st.sampled_from(["a", "b", "c d", "é", None]), min_size=2, max_size=12))
def test_texts_that_repeat_have_a_code_each_and_all_others_have_zero(cells):
    codes = encoded([*cells, "new"], fitted_on=[*cells, "x", "x"]).codes[:, 0]
    for cell, code in zip([*cells, "new"], codes, strict=True):
        assert (code > 0) == (cells.count(cell) > 1)
        assert not code or (codes == code).sum() == cells.count(cell)


NUMBERS = [0.1, 2.0, None, 0.1, 7.0] * 5
DAYS = pd.to_datetime(["2024-01-31", "2024-03-02", None] * 5)


@pytest.mark.parametrize(
    ("clean", "other"),
    [
        (NUMBERS, pd.array(NUMBERS, "Float32")),
        (NUMBERS, pd.Series([x and decimal.Decimal(str(x)) for x in NUMBERS])),
        (NUMBERS, ["" if x is None else f" {x:.2f}" for x in NUMBERS]),
        (NUMBERS, pd.Categorical(NUMBERS)),
        (["0.1", "2", "?", "0.1", "7.0"] * 5, [0.1, 2.0, "?", 0.1, 7] * 5),
        (["true", "false", "?"] * 2, [True, False, "?"] * 2),
        (["1.0", "0.10", "?", "n/a"] * 2, pd.Series([1, np.float32(0.1), "?", "n/a"] * 2)),
        (pd.Categorical(["2024-01-31", "2024-03-02"] * 2), DAYS.dropna()[:4]),
        (
            DAYS,
            [" 2024-01-31 ", "2024-03-02", "0000-00-00", *DAYS[3:5].date, "9999-12-31", *DAYS[6:]],
        ),
        (["2024-01-31", "2024-03-02", ""] * 5, DAYS),
        (
            ["2024-01-31 09:00:00 UTC", "2024-03-02T00:00+01:00", "?"],
            pd.to_datetime(["2024-01-31 09:00", "2024-03-01 23:00", None], utc=True),
        ),
        ([True, False, True], pd.Series([1, 0, 1])),
        (pd.Categorical([1, 2, 1, 2]), [1.0, 2.0, 1.0, 2.0]),
        (pd.Categorical(list("abab")), pd.Categorical(list("abab"), list("cba"))),
        (DAYS, DAYS.as_unit("s")),
        (DAYS, DAYS.strftime("%Y-%m-%d")),
        (DAYS.strftime("%Y-%m-%d"), DAYS),
        (DAYS, DAYS.to_period("D")),
        (DAYS, [datetime.date(2024, 1, 31), datetime.date(2024, 3, 2), None] * 5),
        (DAYS.tz_localize("UTC"), DAYS.tz_localize("UTC").tz_convert("Asia/Tokyo")),
        (pd.to_timedelta([1, 5], "h"), pd.to_timedelta([60, 300], "min").as_unit("s")),
    ],
)
def test_the_same_values_in_another_dtype_give_the_same_inputs(clean, other):
    assert np.ptp(np.hstack(encoded(clean)), axis=0).any()
    assert_close(encoded(other, fitted_on=clean), encoded(clean), 1e-6)


def test_a_table_that_has_been_through_a_csv_file_or_an_array_gives_the_same_inputs():
    clean = table().drop(columns="wait")
    encoder, read = Encoder.fit(clean), pd.read_csv(io.StringIO(clean.to_csv(index=False)))
    for other in read, clean.to_numpy(), clean.to_numpy().tolist():
        assert_close(encoder.transform(as_table(other)), encoder.transform(clean), 1e-6)


def test_a_table_in_arrows_types_is_fitted_and_read_as_the_same_table():
    arrow = pytest.importorskip("pyarrow")  # pandas is also tested without it
    clean = table().sample(frac=1, random_state=0)
    stored, expected = arrow.Table.from_pandas(clean), Encoder.fit(clean).transform(clean)
    for other in map(as_table, (stored, stored.to_pandas(types_mapper=pd.ArrowDtype))):
        assert_close(Encoder.fit(other).transform(other), expected, 1e-6)
        assert_close(Encoder.fit(clean).transform(other), expected, 1e-6)


def test_codes_that_look_like_numbers_stay_apart():
    codes = ["250.0", "250.00", "001", "1", "12E456", "1234567890123456789", "1234567890123456788"]
    assert len(set(encoded(codes * 2).codes[:, 0]) - {0}) == len(codes)


@pytest.mark.parametrize("empty", [[np.nan] * 2, [pd.NaT] * 2, [None] * 2])
def test_an_empty_column_is_left_out_or_is_missing_whatever_its_dtype(empty):
    assert not np.hstack(encoded(["a", DAYS[0]], fitted_on=empty)).size
    for clean in [1.0, 2.0], DAYS[:2], pd.to_timedelta([1, 2], "D"), list("aabb"):
        assert not np.hstack(encoded(empty, fitted_on=clean)).any()


def test_a_gap_or_a_huge_number_that_fit_never_saw_gives_finite_inputs():
    scores, scaled, _ = encoded([np.nan, 1e300, -1e300], fitted_on=[1.0, 2.0, 3.0])
    assert_close(np.c_[scores, scaled], np.array([[0, 0], [1.5**0.5, 3], [-(1.5**0.5), -3]]), 1e-3)


@pytest.mark.parametrize(
    ("clean", "other", "message"),
    [
        ([1.0, 2.0], [1.0, np.inf], "'c' has an infinity in row 1"),
        ([1.0, 2.0], ["1", "1,5"], "'c' held numbers in `fit`, but has '1,5' in row 1"),
        ([1.0, 2.0], DAYS, "'c' must hold real numbers"),
        ([1.0, 2.0], pd.to_timedelta([1], "D"), "'c' must hold real numbers"),
        (pd.to_timedelta([1, 2], "D"), [1.0], "'c' held durations"),
        (DAYS, ["31/01/2024"], "'c' held dates.* has '31/01/2024'"),
        (DAYS, DAYS.tz_localize("UTC"), "'c' had no time zone"),
    ],
)
def test_cells_that_would_be_misread_are_named(clean, other, message):
    with pytest.raises(ValueError, match=message):
        encoded(other, fitted_on=clean)


X = table(10)
Y = target(X).rename("price")


@pytest.mark.parametrize(
    ("settings", "given", "message"),
    [
        ({}, {"y": Y.mask(Y.index == 3)}, "'price' is missing .* row 3"),
        ({}, {"y": Y.astype("Float64").mask(Y.index == 3)}, "'price' is missing .* row 3"),
        ({}, {"y": Y.mask(Y.index == 4, np.inf)}, "'price' has an infinity .* row 4"),
        ({}, {"y": ["1"] * 9 + ["n/a"]}, "`y` is not a number .* row 9"),
        ({}, {"y": Y[:9]}, "`X` has 10 rows, but `y` has 9"),
        ({}, {"X": X.assign(size=-np.inf)}, "'size' has an infinity"),
        ({}, {"X": X[["size", "size"]]}, r"several columns .* \['size'\]"),
        ({}, {"sample_weight": -np.ones(10)}, "`sample_weight` is -1.0 at position 0"),
        ({}, {"groups": np.zeros(10)}, "`groups` has only one group"),
        ({}, {"groups": np.eye(10, 2)}, r"`groups` has shape \(10, 2\)"),
        ({}, {"y": np.ma.masked_less(np.arange(10.0), 1)}, "`y` is missing .* row 0"),
        ({"cv": 11}, {}, "`cv` is 11"),
        ({"cv": [([0, 1], [1, 2])]}, {}, "Split 0 of `cv` needs"),
        ({"cv": [([0, 1], [10])]}, {}, "Split 0 of `cv` must be"),
        ({"n_configs": 0}, {}, "`n_configs` must be a whole number above 0"),
        ({"time_limit": "1 min"}, {}, "`time_limit` must be a number"),
    ],
)
def test_bad_arguments_are_named_before_any_training(settings, given, message):
    with pytest.raises(ValueError, match=message):
        TabularRegressor(**settings).fit(**{"X": X, "y": Y, **given})


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (Y, "Use TabularRegressor"),
        (["a"] * 10, "only one class"),
        (["a", 1] * 5, "int and str"),
        (np.array([b"a", b"b"] * 5), "holds bytes"),
    ],
)
def test_labels_that_are_no_classes_are_refused(y, message):
    with pytest.raises(ValueError, match=message):
        TabularClassifier().fit(X, y)


@given(st.lists(st.integers(0, 3), min_size=6, max_size=60), st.booleans())
def test_folds_hold_out_each_used_row_once_and_spread_classes_or_keep_groups(labels, by_group):
    y = np.array(labels)
    is_used, groups = np.arange(len(y)) != 2, np.arange(len(y)) // 2 if by_group else None
    folds = folds_for(None, None, y, groups, is_used, np.random.default_rng(0))
    assert sorted(np.concatenate([held for _, held in folds])) == np.flatnonzero(is_used).tolist()
    for training, held in folds:
        assert sorted([*training, *held]) == np.flatnonzero(is_used).tolist()
        assert not by_group or set(groups[training]).isdisjoint(groups[held])
    counts = [np.bincount(y[held], minlength=4) for _, held in folds]
    assert by_group or np.ptp(counts, axis=0).max() <= 1


def test_only_a_skewed_target_that_starts_near_zero_gets_a_log_link():
    skewed = np.random.default_rng(0).lognormal(size=1000)
    targets = skewed, np.log(skewed), skewed - 1, skewed + 100, 0 * skewed
    names = [Objective.for_numbers(y, np.ones(1000)).name for y in targets]
    assert names == ["poisson_deviance", *["rmse"] * 4]
