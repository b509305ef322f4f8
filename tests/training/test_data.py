"""What reaches the loss from tables, tensors, mapped files, lists and loaders."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import abreast as ab
from abreast.training.data import Stream, as_numeric, columns_of, is_stream, opened_dataset
from abreast.training.state import Placement, _placement
from tests.hardware import only_on_a_cpu

PLACEMENT = Placement.following((), None)
VALUES = np.arange(12, dtype=np.float32).reshape(4, 3)
FRAME = pd.DataFrame(VALUES, columns=["a", "b", "c"])
IDS = 2**24 + np.array([1, 3, 5, 7])
PRICES = [0.5, 1.5, 2.5, 3.5]


def seen_by_loss(fn, data):
    def loss(member, batch, key):
        return fn(batch) + 0 * member["w"]

    run = ab.fit([{"w": jnp.zeros(())}], loss, optax.sgd(0.0), data, epochs=1)
    return run.history["loss"][0, 0]


def read(reading):
    with reading as batches:
        return [np.asarray(batch).tolist() for _, batch in batches]


def matched(table, trained=FRAME):
    return as_numeric("validation", table, columns_of(trained))


@given(st.permutations(["a", "b", "c", "note"]))
def test_columns_are_matched_by_name(order):
    np.testing.assert_array_equal(matched(FRAME.assign(note="text")[order]), VALUES)


def test_names_need_not_be_strings_and_a_table_without_any_is_an_array():
    numbered = pd.DataFrame(VALUES)
    for table, trained in [(numbered[[2, 0, 1]], numbered), (numbered, FRAME), (FRAME, numbered)]:
        np.testing.assert_array_equal(matched(table, trained), VALUES)
    assert matched(VALUES) is VALUES


def test_columns_that_cannot_be_matched_are_refused():
    with pytest.raises(ValueError, match=r"validation lacks the columns \['b'\]"):
        matched(FRAME.rename(columns={"b": "height"}))
    twice = FRAME.set_axis(["a", "a", "c"], axis=1)
    np.testing.assert_array_equal(matched(twice, twice), VALUES)
    with pytest.raises(ValueError, match="several are named 'a'"):
        matched(twice.iloc[:, ::-1], twice)


def test_later_batches_follow_the_first():
    stream = Stream("data", [FRAME, FRAME[["c", "a", "b"]]], PLACEMENT)
    assert read(stream.one_pass()) == [VALUES.tolist()] * 2
    with pytest.raises(ValueError, match=r"data\[1\] has the columns \['d'\]"):
        read(Stream("data", [FRAME, FRAME.assign(d=1)], PLACEMENT).one_pass())


@pytest.mark.parametrize(
    "gappy",
    [
        pd.Categorical([3, 1, None, 2]),
        pd.array([3, 1, None, 2], "Int64"),
        pd.array([3, 1, None, 2], "Float32"),
        pd.array([True, False, None, True], "boolean"),
    ],
)
def test_a_missing_cell_is_nan(gappy):
    expected = [np.nan if pd.isna(value) else float(value) for value in gappy]
    table = as_numeric("data", pd.DataFrame({"grade": gappy, "rooms": [1, 2, 3, 4]}))
    np.testing.assert_array_equal(table.T, [expected, [1, 2, 3, 4]])
    np.testing.assert_array_equal(as_numeric("data", pd.Series(gappy)), expected)


def test_a_masked_value_is_nan():
    np.testing.assert_array_equal(as_numeric("data", np.ma.masked_equal([3, -9], -9)), [3, np.nan])
    assert as_numeric("data", np.ma.masked_equal([3, 1], -9)).dtype.kind == "i"


@pytest.mark.parametrize(
    "data",
    [
        pd.DataFrame({"customer": IDS, "price": PRICES}),
        pd.DataFrame({"customer": np.r_[0, 2**25 + np.arange(99)], "price": 0.5}),
        pd.DataFrame({"user_id": [5, 70_000_001, 9, 8], "price": PRICES}),
        pd.DataFrame({"userId": [5, 70_000_001, np.nan, 8], "price": PRICES}),
        pd.DataFrame({"shop": pd.Categorical([5, 70_000_001, 9, 8]), "price": PRICES}),
        pd.Series([*IDS, None], dtype="Int64"),
        np.ma.masked_equal([*IDS, 0], 0),
    ],
)
def test_an_id_that_would_be_rounded_is_refused(data):
    with pytest.raises(ValueError, match=r"data holds \d+.*would become \d+ as float32"):
        as_numeric("data", data)
    with jax.enable_x64():
        assert as_numeric("data", data).dtype == np.float64


@pytest.mark.parametrize(
    "column",
    [
        {"population": [331_449_281, 38_250_001, 520, 1_411_778_724]},
        {"paid": [123_456_789.01, 0.1, 19.99, 5.0]},
        {"time": 1_700_000_001 + 86_400 * np.arange(4)},
        {"id": [1, 2, 3, 2**24]},
        {"id": IDS.astype("float32")},
    ],
)
def test_quantities_and_small_ids_are_taken(column):
    table = pd.DataFrame({**column, "price": PRICES})
    for rows in (table, table[:1]):
        np.testing.assert_array_equal(as_numeric("data", rows), rows.to_numpy(float))


def test_integers_that_would_wrap_are_refused():
    assert seen_by_loss(lambda x: x.max() / 2.0**31, np.array([-(2**31), 2**31 - 1])) == 1
    with pytest.raises(ValueError, match=r"data\[1\] holds 2147483648"):
        seen_by_loss(jnp.sum, (np.ones(2), np.array([0, 2**31])))
    with pytest.raises(ValueError, match=r"data\[1\] holds 2147483648"):
        read(Stream("data", [np.arange(2), np.array([0, 2**31])], PLACEMENT).one_pass())


class Tensor:
    """As PyTorch's, it gives NumPy no bfloat16, and it has a name as a Series does."""

    name = None

    def __init__(self, values, dtype="torch.float32"):
        self.values, self.dtype, self.shape, self.ndim = values, dtype, values.shape, values.ndim

    def detach(self):
        return self

    def float(self):
        return Tensor(self.values)

    def __array__(self, dtype=None, copy=None):
        if self.dtype == "torch.bfloat16":
            raise TypeError("Got unsupported ScalarType BFloat16")
        return self.values


def test_a_tensor_of_bfloat16_keeps_its_type():
    array = as_numeric("data", Tensor(VALUES[0], "torch.bfloat16"))
    assert array.dtype == jnp.bfloat16 and array.tolist() == [0, 1, 2]


def test_a_list_of_two_columns_is_inputs_and_targets():
    found = seen_by_loss(lambda batch: batch[0] @ batch[1], [FRAME["a"], FRAME["b"]])
    assert found == VALUES[:, 0] @ VALUES[:, 1]


@pytest.mark.parametrize(
    ("data", "is_in_batches"),
    [
        ([FRAME[["a", "b"]], FRAME[["c"]]], False),
        ([FRAME, FRAME["a"]], False),
        ([Tensor(VALUES), Tensor(VALUES[:, :1])], False),
        ([FRAME[:2], FRAME[2:]], True),
        ([FRAME["a"][:2], FRAME["a"][2:]], True),
        ([Tensor(VALUES), Tensor(VALUES[:1])], True),
        ([Tensor(VALUES)] * 4, True),
    ],
)
def test_what_a_list_means(data, is_in_batches):
    assert is_stream("data", data, is_cut=False) == is_in_batches


@pytest.mark.parametrize("item", [pd.Series(PRICES), Tensor(VALUES), pd.DataFrame(VALUES)])
def test_two_like_arrays_of_any_library_are_refused_unless_the_training_data_tells(item):
    with pytest.raises(ValueError, match="2 like arrays"):
        is_stream("data", [item, item], is_cut=False)
    array = np.asarray(item)
    assert is_stream("validation", [item, item], is_cut=True, like=array)
    assert not is_stream("validation", [item, item], is_cut=True, like=[array, array])


@only_on_a_cpu("only a CPU computes on a mapped file")
@pytest.mark.parametrize("dtype", ["float64", "int64", ">f4", "float32"])
def test_a_mapped_file_stays_out_of_memory(dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(_placement, "_BYTES_AT_ONCE", 100)
    expected = np.arange(35 * 4).reshape(35, 4)
    mapped = np.memmap(tmp_path / "rows", dtype, "w+", shape=expected.shape)
    mapped[:] = expected
    for part in (np.s_[:], np.s_[1:], np.s_[:, :-1]):
        usable = _placement._usable_in_place(mapped[part])
        placed = PLACEMENT.examples(usable)
        assert (
            isinstance(usable, np.memmap) and placed.unsafe_buffer_pointer() == usable.ctypes.data
        )
        np.testing.assert_array_equal(placed, expected[part])


class Popping:
    def __iter__(self):
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        return self.left.pop(0)


class OneIterator:
    """As a PyTorch loader with persistent workers, it rewinds its one iterator for each pass."""

    def __init__(self):
        self.iterator = Popping()

    def __iter__(self):
        self.iterator.left = list(VALUES)
        return self.iterator


class Wrapped:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader


def as_both(loader):
    data = opened_dataset("data", loader, False, False, PLACEMENT)
    return data, opened_dataset("validation", loader, False, False, PLACEMENT, None, data)


@pytest.mark.parametrize("wrap", [Wrapped, lambda loader: loader])
@pytest.mark.parametrize("order", [(0, 1, 0, 1), (1, 0, 1, 0)])
def test_one_loader_gives_every_batch_to_training_and_to_validation(wrap, order):
    streams = as_both(wrap(OneIterator()))
    assert [read(streams[i].one_pass()) for i in order] == [VALUES.tolist()] * 4


def test_and_training_goes_on_from_where_it_was():
    data, validation = as_both(OneIterator())
    for start in (0, 3):
        assert read(data.stretch(start, start + 3)) == [*VALUES.tolist() * 2][start : start + 3]
        assert read(validation.one_pass()) == VALUES.tolist()


def test_one_generator_cannot_be_both():
    with pytest.raises(ValueError, match="`data` and `validation` are one iterator"):
        as_both(batch for batch in VALUES)
