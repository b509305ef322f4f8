"""Damaged copies of a JSON document."""

import copy
import json

from hypothesis import strategies as st

_ODD_VALUES = [None, True, -1, 0, 10**400, 10**9, 0.5, float("nan"), "", "x", [], [[]], [10**9], {}]
_ODD_VALUES += [{"x": None}, [None, None], "float64", "O", "threefry2x32"]


def _places(node, path=()):
    yield path
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield from _places(node[key], (*path, key))


@st.composite
def edits_of(draw, document):
    """Its text, with one part removed or replaced, or cut short, or nested without end."""
    holder = [copy.deepcopy(document)]
    *path, last = draw(st.sampled_from(list(_places(holder))[2:]))
    parent = holder
    for key in path:
        parent = parent[key]
    damage = draw(st.sampled_from(["replace"] * 6 + ["remove", "remove", "cut", "nest"]))
    if damage == "remove":
        del parent[last]
    else:
        parent[last] = "NEST" if damage == "nest" else draw(st.sampled_from(_ODD_VALUES))
    text = json.dumps(holder[0]).replace('"NEST"', "[" * 50_000 + "]" * 50_000)
    return text[: len(text) // 2] if damage == "cut" else text
