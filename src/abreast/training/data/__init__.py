"""What `fit` trains on: arrays, streams, each member's rows, and their order."""

from abreast.training.data._conversion import Columns, as_numeric, columns_of
from abreast.training.data._datasets import Dataset, HeldArrays, Stream, opened_dataset
from abreast.training.data._examples import (
    batch_of,
    batch_type,
    count_examples,
    count_of,
    take_examples,
    types_key,
)
from abreast.training.data._lists import is_stream
from abreast.training.data._rows import GivenRows, RowTable
from abreast.training.data._shuffle import shuffled
