"""Telling one run from another, by a record of plain keys that a manifest can hold.

Arrays made on other hardware differ by rounding, so floats are compared by a projection. Functions
cannot be compared across processes, but their traces can, and so can their results.
"""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import numpy as np

from abreast.programs import Staged
from abreast.programs.packs import can_pack_now
from abreast.support import collector_paused
from abreast.training.checkpoint._probes import Probe, Results, lowered_text, runners
from abreast.training.driver import Driver
from abreast.trees import PyTree, describe, is_inexact, kinds_of, to_host

# For each array, its projection and its norm; or a digest, if it does not hold floats.
Summary = list[list[float] | str]
# A JSON object.
Record = dict[str, Any]
_TOLERANCE_HERE, _TOLERANCE_ELSEWHERE = 1e-5, 1e-3  # as a share of an array's norm
_HYPER_TOLERANCE = 1e-6
_PROJECTED_AT_ONCE = 1 << 20
_LABELS = {
    "call": "the function called",
    "members": "the number of members",
    "shapes": "the shapes of the members or of their optimizer",
    "weights": "the initial weights",
    "history": "the names in the history",
    "data_shapes": "the shapes of `data`",
    "validation_shapes": "the shapes of `validation`",
    "weight_decay": "weight decay",
}


@dataclasses.dataclass(frozen=True)
class Description:
    """What a client knows of its run.

    Attributes:
        settings: compared exactly.
        arrays: compared to rounding.
        functions: each with its probes, by kind. A kind may rely on an earlier one's.
        metrics: their values before any training. Rounding may change those, so they only warn.
        in_format_1: makes the identity of that format, if it could have held this run.
    """

    driver: Driver
    call: str
    settings: Mapping[str, object]
    arrays: Mapping[str, PyTree]
    functions: Mapping[str, Mapping[int, Probe]]
    metrics: Mapping[str, list[float]] = dataclasses.field(default_factory=dict)
    in_format_1: Callable[[], Record] | None = None


class Comparison(NamedTuple):
    """What differs from the saved run, and the functions that may or may not."""

    changes: list[str]
    doubts: list[str]


class Identity:
    """Probes compile only when their traces do not settle the matter."""

    def __init__(self, description: Description) -> None:
        driver, roster = description.driver, description.driver.roster
        self._description, self._lanes = description, driver.lanes
        self._platform = f"jax {jax.__version__} on {driver.placement.hardware.backend}"
        settings = {
            "call": description.call,
            "members": len(roster),
            "shapes": _hashed(_shapes(driver)),
            "rng": digest([roster.keys]),
            "history": list(driver.ledger.history),
            **({"monitor": driver.goal[:2]} if driver.goal.patience else {}),
            **description.settings,
        }
        self._settings = json.loads(json.dumps(settings))
        self._hyper = {name: _reals(values).tolist() for name, values in roster.hyper.items()}
        arrays = {"weights": [kind.arrays for kind in kinds_of(roster.members)]}
        self._arrays = {n: _summary(x) for n, x in {**arrays, **description.arrays}.items()}

    @collector_paused()
    def record(self) -> Record:
        running = {}
        functions: dict[str, list[Record]] = {}
        for name, probes in self._description.functions.items():
            traces = {kind: probe.staged() for kind, probe in probes.items()}
            running[name] = self._results(probes, traces)
            functions[name] = [
                {"trace": _trace_digest(traces[kind])} if kind in traces else {}
                for kind in range(max(traces) + 1)
            ]
        for name, by_kind in running.items():
            for kind, results in by_kind.items():
                functions[name][kind]["results"] = results.result()
        return {
            "platform": self._platform,
            "settings": self._settings,
            "hyper": self._hyper,
            "arrays": self._arrays,
            "functions": functions,
            "metrics": self._description.metrics,
        }

    def compare(self, saved: Record) -> Comparison:
        is_here = saved["platform"] == self._platform
        tolerance = _TOLERANCE_HERE if is_here else _TOLERANCE_ELSEWHERE
        changes, doubts = [], []
        for name, old, new in _side_by_side(saved["settings"], self._settings):
            if old != new:
                is_short = not isinstance(old, str | list) and not isinstance(new, str | list)
                changes.append(_label(name) + (f" ({old} there, {new} here)" if is_short else ""))
        for name, old, new in _side_by_side(saved["hyper"], self._hyper):
            is_alike = old is not None and new is not None and len(old) == len(new)
            if not is_alike or not np.allclose(old, new, _HYPER_TOLERANCE, 0, equal_nan=True):
                changes.append(f"`hyper`[{name!r}]")
        for name, old, new in _side_by_side(saved["arrays"], self._arrays):
            if _distance(old, new) > tolerance:
                changes.append(_label(name))
        if changes:  # the functions are probed on those, so they would differ too
            return Comparison(changes, [])

        for name, old, probes in _side_by_side(saved["functions"], self._description.functions):
            if old is None or probes is None:
                changes.append(_label(name))
                continue
            for distance in self._distances(old, probes):
                if distance > tolerance and (is_here or probes[0].is_smooth):
                    changes.append(_label(name))
                elif is_here or distance > _TOLERANCE_HERE:
                    doubts.append(_label("optimizer" if name == "weight_decay" else name))
        for name, values in self._description.metrics.items():
            if not np.allclose(saved["metrics"][name], values, tolerance, 0, equal_nan=True):
                doubts.append(f"metrics[{name!r}]")
        return Comparison(list(dict.fromkeys(changes)), list(dict.fromkeys(doubts)))

    def _distances(self, records: Sequence[Record], probes: Mapping[int, Probe]) -> list[float]:
        """From the saved results, for each probe whose trace is not the saved one."""
        traces = {kind: probe.staged() for kind, probe in probes.items()}
        new = {
            k: staged
            for k, staged in traces.items()
            if records[k]["trace"] != _trace_digest(staged)
        }
        return [
            _distance(records[kind]["results"], results.result())
            for kind, results in self._results(probes, new).items()
        ]

    def _results(
        self, probes: Mapping[int, Probe], traces: Mapping[int, Staged]
    ) -> dict[int, Future[Summary]]:
        """Of the kinds in `traces`."""

        def summarized(run: Results) -> Future[Summary]:
            return self._lanes.start(lambda: _summary(run()))

        may_pack = self._description.driver.roster.options.pack and can_pack_now()
        runs = runners([probes[kind] for kind in traces], list(traces.values()), may_pack)
        return dict(zip(traces, map(summarized, runs), strict=True))


def digest(arrays: Sequence[jax.Array | np.ndarray]) -> str:
    hashed = hashlib.blake2b(digest_size=8)
    for array in arrays:
        hashed.update(f"{np.shape(array)}".encode() + to_host(array).tobytes())
    return hashed.hexdigest()


def projection(values: np.ndarray) -> tuple[float, float]:
    """A flat real array's product with a fixed wave, and its norm."""
    total = squares = 0.0
    for start in range(0, len(values), _PROJECTED_AT_ONCE):
        part = values[start : start + _PROJECTED_AT_ONCE].astype(float)
        part = np.nan_to_num(part, posinf=1, neginf=-1)
        total += part @ np.sin(np.arange(start + 1, start + 1 + len(part), dtype=float))
        squares += part @ part
    return float(total), float(squares**0.5)


def _trace_digest(staged: Staged) -> str:
    return _hashed(lowered_text(staged) + digest(staged.closed_over))


def _hashed(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def _shapes(driver: Driver) -> str:
    parts = []
    for cohort in driver.cohorts:
        state, constants = cohort.types
        parts += [str(cohort.members.tolist()), *cohort.roles.each]
        for named in (state.arrays, state.optimizer, constants.arrays):
            parts += [f"{name} {describe(named[name])}" for name in sorted(named)]
    return ", ".join(parts)


def _reals(array: jax.Array) -> np.ndarray:
    values = to_host(array).reshape(-1)
    return np.concatenate([values.real, values.imag]) if np.iscomplexobj(values) else values


def _summary(tree: PyTree) -> Summary:
    def of_one(x: jax.Array) -> list[float] | str:
        if is_inexact(x):
            return list(projection(_reals(x)))
        return digest([to_host(x).astype(np.int64)])

    arrays = jax.tree.leaves(tree)  # a shared backbone is among them once for each kind
    found = {key: of_one(x) for key, x in {id(x): x for x in arrays}.items()}
    return [found[id(x)] for x in arrays]


def _distance(old: Summary | None, new: Summary | None) -> float:
    """The largest relative change between two summaries."""
    if old is None or new is None or len(old) != len(new):
        return np.inf
    norms = [each[1] for each in old if isinstance(each, list)]
    # An array that is zero in theory, as some gradients are, holds only rounding.
    floor = max(norms, default=0) * _TOLERANCE_ELSEWHERE
    distance = 0.0
    for before, after in zip(old, new, strict=True):
        if before != after:
            if not (isinstance(before, list) and isinstance(after, list)):
                return np.inf
            change = np.abs(np.subtract(before, after)).max()
            distance = max(distance, change / max(before[1], after[1], floor))
    return distance


def _side_by_side(old: Record, new: Mapping[str, object]) -> list[tuple[str, Any, Any]]:
    return [(name, old.get(name), new.get(name)) for name in {**old, **new}]


def _label(name: str) -> str:
    return _LABELS.get(name, f"`{name}`")
