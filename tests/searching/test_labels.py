"""Users' values and text in tables."""

import itertools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from abreast.support import distinct_labels, format_table

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text("1 \n#'")


@pytest.mark.parametrize(
    ("values", "labels"),
    [
        ([0.99999, 0.999999, 1.0, 1 / 3], ["0.99999", "0.999999", "1", "0.3333"]),
        (np.float32([0.1, 0.10001, 0.1, np.nan, np.nan]), ["0.1", "0.10001", "0.1", "nan", "nan"]),
        ([(0.9, 0.99999), (0.9, 1.0)], ["(0.9, 0.99999)", "(0.9, 1)"]),
        ([1, "1", None, "None", "relu"], ["1", "'1'", "None", "'None'", "relu"]),
        ([lambda: 0, lambda: 1, np.tanh], ["<lambda>#1", "<lambda>#2", "tanh"]),
        (jax.random.wrap_key_data(np.uint32([[0, 1], [0, 2]])), ["(0, 1)", "(0, 2)"]),
    ],
)
def test_labels_are_as_short_as_tells_the_values_apart(values, labels):
    assert distinct_labels(values) == labels


@given(st.lists(SCALARS | st.lists(SCALARS, max_size=2) | st.floats(1, 1.0001), max_size=6))
def test_unlike_values_never_have_one_label(values):
    labelled = zip(values, distinct_labels(values), strict=True)
    for (one, its), (other, others) in itertools.combinations(labelled, 2):
        assert one == other or its != others


def test_a_row_stays_on_one_line():
    table = format_table([["a\nb", "größe"], ["\t\x1b\u2028", 1]])
    assert table.splitlines() == [r"a\nb          größe", r"\t\x1b\u2028  1"]
