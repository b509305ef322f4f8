"""What `fit` trains on: arrays, streams, each member's rows, and their order."""

from abreast.training.data._conversion import Columns, as_numeric, columns_of
from abreast.training.data._datasets import Dataset, HeldArrays, Stream, opened_dataset
from abreast.training.data._examples import (
    GivenRows,
    checked_rows,
    count_examples,
    take_examples,
)
from abreast.training.data._lists import is_stream
from abreast.training.data._shuffle import shuffled
