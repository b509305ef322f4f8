"""Sizes in bytes: reading them as people type them, and printing them."""

import math
import numbers
import re

_SIZE = re.compile(r"\s*([\d_]*\.?\d+(?:e[-+]?\d+)?)\s*(?:([kmgt])(i?))?(?:b|bytes?)?\s*", re.I)
_EXAMPLES = 'bytes, or text such as "512MiB" or "1.5 GB"'


def parse_bytes(argument: str, size: object) -> int:
    """K, M, G and T are powers of 1,000; Ki, Mi, Gi and Ti are powers of 1,024."""
    if isinstance(size, str):
        if not (match := _SIZE.fullmatch(size)):
            hint = " Use a point for decimals, and no separator." if "," in size else ""
            raise ValueError(f"`{argument}` must be {_EXAMPLES}, not {size!r}.{hint}")
        number, prefix, binary = match.groups()
        power = 1 + "kmgt".index(prefix.lower()) if prefix else 0
        count = float(number.replace("_", "")) * (1024 if binary else 1000) ** power
    elif isinstance(size, numbers.Real) and not isinstance(size, bool):
        count = float(size)
    else:
        raise TypeError(f"`{argument}` must be {_EXAMPLES}, not {size!r}.")
    if not 1 <= count < math.inf:
        raise ValueError(f"`{argument}` must be finite and at least 1 byte, not {size!r}.")
    return int(count)


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"
