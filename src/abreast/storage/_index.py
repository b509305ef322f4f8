"""Checking a file's index against itself and against the tensors, before any is read."""

import json
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

T = TypeVar("T")
SCALARS = (bool, int, float, str)
# The types that every safetensors reader knows. Others are stored as their bytes, on one more axis.
NATIVE = {"bool": "BOOL", "bfloat16": "BF16"}
NATIVE |= {f"float{bits}": f"F{bits}" for bits in (16, 32, 64)}
NATIVE |= {f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)}
NATIVE |= {f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)}


def checked_index(text: str, handle: Any) -> dict[str, Any]:
    """Raises a ValueError that says what is wrong, but not in which file."""
    try:
        index: dict[str, Any] = _typed("the index", json.loads(text), dict)
    except RecursionError:
        raise ValueError("its index is nested too deeply") from None
    arrays, held = _typed("arrays", index.get("arrays"), dict), set(handle.keys())
    for name, entry in arrays.items():
        if name not in held:
            raise ValueError(f"it lacks {name}, which its index lists")
        _check_tensor(name, _typed(name, entry, dict), handle.get_slice(name))
    if extra := held - arrays.keys():
        raise ValueError(f"its index lacks the tensor {min(extra)}")
    for name, kinds in _typed("members", index.get("members"), dict).items():
        _check_members(name or "its root", _typed(name, kinds, list), arrays)
    _check_scalars(index.get("scalars"))
    index.setdefault("notes", None)
    return index


def _typed(name: str, value: object, expected: type[T]) -> T:
    if type(value) is not expected:
        raise ValueError(f"its index needs a {expected.__name__} for {name}")
    return value


def _counts(name: str, values: object) -> list[int]:
    return [_typed(name, value, int) for value in _typed(name, values, list)]


def _check_tensor(name: str, entry: dict[str, object], tensor: Any) -> None:
    shape, dtype = _counts(name, entry.get("shape")), _typed(name, entry.get("dtype"), str)
    stored = tensor.get_dtype(), tensor.get_shape()
    if stored != _stored_as(shape, dtype, entry.get("key")):
        raise ValueError(
            f"its index has {dtype}{shape} at {name}, but the tensor is {stored[0]}{stored[1]}"
        )


def _stored_as(shape: list[int], name: str, key: Any) -> tuple[str, list[int]] | None:
    """The type and shape of the tensor for such an array; None if there is no such array."""
    try:
        if key is not None:
            one = jax.eval_shape(lambda: jax.random.key(0, impl=_typed("a key", key, str)))
            words = jax.eval_shape(jax.random.key_data, one).shape
            return ("U32", [*shape, *words]) if str(one.dtype) == name else None
        dtype = jnp.dtype(name)
    except (TypeError, ValueError, SyntaxError):
        return None
    if dtype.name in NATIVE:
        return NATIVE[dtype.name], shape
    is_number = jnp.issubdtype(dtype, np.number) and dtype.kind != "m"
    return ("U8", [*shape, dtype.itemsize]) if is_number else None


def _check_members(name: str, kinds: list[object], arrays: dict[str, Any]) -> None:
    positions = []
    for item in kinds:
        kind = _typed(f"a kind at {name}", item, dict)
        members = _counts(f"the members at {name}", kind.get("members"))
        shared = _typed(f"what is shared at {name}", kind.get("shared"), list)
        _check_scalars(kind.get("scalars"))
        for path, tensor in _typed(f"the arrays at {name}", kind.get("arrays"), dict).items():
            if _typed(path, tensor, str) not in arrays:
                raise ValueError(f"it lacks {tensor}, which its index lists")
            if path not in shared and arrays[tensor]["shape"][:1] != [len(members)]:
                raise ValueError(f"{tensor} should have a row for each of {len(members)} members")
        positions += members
    if not positions or sorted(positions) != list(range(len(positions))):
        raise ValueError(f"its index does not list each member at {name} once")


def _check_scalars(scalars: object) -> None:
    for path, value in _typed("scalars", scalars, dict).items():
        if type(value) not in SCALARS:
            raise ValueError(f"its index needs a number or a string for {path}")
