"""Tables as text, and short labels for the values in them."""

import collections
from collections.abc import Hashable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

_FEWEST_DIGITS, _ALL_DIGITS = 4, 17
_MOST_ITEMS = 16


def format_table(rows: Sequence[Sequence[object]]) -> str:
    """Aligned columns, with exactly one line for each row."""
    texts = [[one_line(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in texts)


def one_line(text: str) -> str:
    """The text with its newlines, tabs and other control characters escaped as in Python."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def label(value: object, digits: int = _FEWEST_DIGITS) -> str:
    """A short text for a value, which is the same in every process.

    The checkpoint of a search holds the labels of its configs, so they must not change.
    """
    if isinstance(value, float):
        return f"{value:.{digits}g}"
    if isinstance(value, list | tuple):
        return f"({', '.join(label(item, digits) for item in value)})"
    if isinstance(name := getattr(value, "__name__", None), str):
        return name
    text = " ".join(str(value).split())
    return type(value).__name__ if " at 0x" in text else text


def distinct_labels(values: Iterable[object]) -> list[str]:
    """A short label for each value, such that two values look the same only if they are equal.

    Numbers get as many digits as it takes. Values that no digits tell apart, such as 1 and "1",
    are shown as Python writes them, and any that still look alike, such as lambdas, are numbered.
    """
    plain = list(map(_without_arrays, values))
    keys = list(map(_comparable, plain))
    unlike = dict(zip(keys, plain, strict=True))
    labels = {key: one_line(label(value)) for key, value in unlike.items()}
    for digits in range(_FEWEST_DIGITS + 1, _ALL_DIGITS + 1):
        labels |= {key: one_line(label(unlike[key], digits)) for key in _clashing(labels)}
    for key in _clashing(labels):
        if " at 0x" not in (text := repr(unlike[key])):
            labels[key] = one_line(text)
    while clashing := _clashing(labels):
        labels |= {key: f"{labels[key]}#{number}" for number, key in enumerate(clashing, 1)}
    return [labels[key] for key in keys]


def _clashing(labels: dict[Hashable, str]) -> list[Hashable]:
    counts = collections.Counter(labels.values())
    return [key for key, text in labels.items() if counts[text] > 1]


def _without_arrays(value: object) -> object:
    """Scalars and small arrays become Python numbers and lists. Large ones print in short."""
    if not isinstance(value, np.generic | np.ndarray | jax.Array) or value.size > _MOST_ITEMS:
        return value
    is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
    return (jax.random.key_data(jnp.asarray(value)) if is_key else value).tolist()


def _comparable(value: object) -> Hashable:
    """A key that equal values share. All NaNs share one, and True does not share that of 1."""
    if isinstance(value, list | tuple):
        return type(value), *map(_comparable, value)
    if isinstance(value, dict):
        return dict, *map(_comparable, value.items())
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, float) and np.isnan(value):
        return float, "nan"
    try:
        hash(value)
    except TypeError:
        return object, id(value)
    return type(value) is bool, value
