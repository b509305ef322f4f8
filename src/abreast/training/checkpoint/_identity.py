"""Telling one run from another, by a record of plain keys that a manifest can hold.

Data is hashed exactly. Weights drawn on other hardware differ by rounding, so they are compared by
projections. Functions cannot be compared across processes, but their traces can, and so can their
results. A manifest of release 0.2 has no "contents", "versions" or outlines.
"""

import json
import sys
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from abreast.programs import Staged
from abreast.programs.packs import can_pack_now
from abreast.support import collector_paused
from abreast.training.checkpoint._description import (
    Comparison,
    Description,
    Doubt,
    Record,
    label,
    optimizer_types,
)
from abreast.training.checkpoint._digests import (
    Summary,
    digest,
    distance,
    levelled_summary,
    summary,
    text_digest,
)
from abreast.training.checkpoint._probes import (
    Probe,
    Results,
    outline,
    rounding_error,
    runners,
    trace_digest,
)
from abreast.training.state import ROW_OF, ThreadPool
from abreast.training.trace import Job
from abreast.trees import PyTree, describe, is_inexact, kinds_of, to_host

_TOLERANCE_HERE, _TOLERANCE_ELSEWHERE = 1e-5, 1e-3  # as a share of an array's norm
_HYPER_TOLERANCE = 1e-6
_TRACED_LIBRARIES = "abreast", "optax", "flax", "equinox", "haiku"


def tolerance_for(is_here: bool) -> float:
    return _TOLERANCE_HERE if is_here else _TOLERANCE_ELSEWHERE


class Identity:
    """Probes compile only when their traces do not settle the matter."""

    def __init__(self, description: Description) -> None:
        job = description.trainer.job
        self._description = description
        self._platform = f"jax {jax.__version__} on {job.placement.hardware.backend}"
        self._versions = {
            name: getattr(sys.modules[name], "__version__", "")
            for name in _TRACED_LIBRARIES
            if name in sys.modules
        }
        settings = {
            "call": description.call,
            "members": len(job.members),
            "shapes": text_digest(_shapes(job)),
            "rng": digest([job.keys]),
            "history": list(description.trainer.history.values),
            **({"monitor": job.goal[:2]} if job.goal.patience else {}),
            **description.settings,
        }
        self._settings = json.loads(json.dumps(settings))
        self._hyper = {name: _reals(values).tolist() for name, values in job.hyper.items()}
        weights = [kind.arrays for kind in kinds_of(job.members)]
        self._arrays = {
            n: summary(x) for n, x in {"weights": weights, **description.arrays}.items()
        }
        self._contents: dict[str, Record] = {"weights": {"rounded": levelled_summary(weights)}}
        self._contents |= {name: _contents(tree) for name, tree in description.arrays.items()}
        for name, stream in description.streams.items():
            if (exact := stream.list_digest()) is not None:
                self._contents[name] = {"digest": exact}

    @collector_paused()
    def record(self, threads: ThreadPool) -> Record:
        running = {}
        functions: dict[str, list[Record]] = {}
        for name, probes in self._description.functions.items():
            traces = {kind: probe.staged() for kind, probe in probes.items()}
            running[name] = self._results(probes, traces, threads)
            functions[name] = [{} for _ in range(max(traces) + 1)]
            for kind, staged in traces.items():
                drawn = outline(staged, probes[kind].is_smooth)
                functions[name][kind] = {"trace": trace_digest(staged), "outline": drawn}
        for name, by_kind in running.items():
            for kind, results in by_kind.items():
                functions[name][kind]["results"] = results.result()
        return {
            "platform": self._platform,
            "versions": self._versions,
            "settings": self._settings,
            "hyper": self._hyper,
            "arrays": self._arrays,
            "contents": self._contents,
            "functions": functions,
            "metrics": self._description.metrics,
        }

    def compare(self, saved: Record, threads: ThreadPool) -> Comparison:
        is_here = saved["platform"] == self._platform
        if changes := self._changed_inputs(saved, is_here):
            return Comparison(changes)  # the functions are probed on those, so they differ too
        versions = saved.get("versions", {})
        traces_alike = is_here and all(versions.get(n, v) == v for n, v in self._versions.items())
        is_outdated, doubts = not (traces_alike and versions), []
        for name, old, probes in _side_by_side(saved["functions"], self._description.functions):
            if old is None or probes is None:
                changes.append(label(name))
                continue
            traces = {kind: probe.staged() for kind, probe in probes.items()}
            traces = {
                k: each for k, each in traces.items() if old[k]["trace"] != trace_digest(each)
            }
            is_outdated |= bool(traces)
            for kind, results in self._results(probes, traces, threads).items():
                probe, before = probes[kind], old[kind].get("outline")
                after = outline(traces[kind], probe.is_smooth)
                is_same = before is not None and _is_same_program(before, after, is_here)
                change = distance(old[kind]["results"], results.result())
                if change > tolerance_for(is_here):
                    # On other hardware, a step may amplify rounding without any bound.
                    may_amplify = not is_here and not probe.is_smooth
                    if not (may_amplify and (is_same or change <= rounding_error(probe))):
                        changes.append(label(name))
                        continue
                if before is not None and (is_here or not is_same):
                    is_reworded = is_same or _is_reworded(before, after, traces_alike)
                    doubts.append(Doubt(name, kind, is_reworded))
        return Comparison(list(dict.fromkeys(changes)), tuple(doubts), is_here, is_outdated)

    def _changed_inputs(self, saved: Record, is_here: bool) -> list[str]:
        tolerance, changes = tolerance_for(is_here), []
        for name, old, new in _side_by_side(saved["settings"], self._settings):
            if name == "entries" and name not in saved["settings"]:  # release 0.2 kept four digits
                continue
            if old != new:
                is_short = not isinstance(old, str | list) and not isinstance(new, str | list)
                changes.append(label(name) + (f" ({old} there, {new} here)" if is_short else ""))
        for name, old, new in _side_by_side(saved["hyper"], self._hyper):
            is_alike = old is not None and new is not None and len(old) == len(new)
            if not is_alike or not np.allclose(old, new, _HYPER_TOLERANCE, 0, equal_nan=True):
                is_own = not name.startswith(ROW_OF)
                changes.append(f"`hyper`[{name!r}]" if is_own else label(name.removeprefix(ROW_OF)))
        for name, old, new in _side_by_side(saved["arrays"], self._arrays):
            if distance(old, new) > tolerance:
                changes.append(label(name))
        for name, old, new in _side_by_side(saved.get("contents", {}), self._contents):
            if old is None or new is None:  # a list of batches may have become a loader
                continue
            if name == "weights":
                is_same = distance(old["rounded"], new["rounded"]) <= tolerance
            elif is_here or "rounded" not in old or "rounded" not in new:
                is_same = old["digest"] == new["digest"]
            else:
                is_same = distance(old["rounded"], new["rounded"]) <= _TOLERANCE_HERE
            if not is_same:
                changes.append(label(name))
        return list(dict.fromkeys(changes))

    def _results(
        self, probes: Mapping[int, Probe], traces: Mapping[int, Staged], threads: ThreadPool
    ) -> dict[int, Future[Summary]]:
        """Of the kinds in `traces`."""

        def summarized(run: Results) -> Future[Summary]:
            return threads.start(lambda: [each for results in run() for each in summary(results)])

        may_pack = self._description.trainer.job.options.pack and can_pack_now()
        runs = runners([probes[kind] for kind in traces], list(traces.values()), may_pack)
        return dict(zip(traces, map(summarized, runs), strict=True))


def _contents(data: PyTree) -> Record:
    """Floats that JAX has computed may round otherwise on another backend or version."""
    leaves = jax.tree.leaves(data)
    is_computed = any(isinstance(x, jax.Array) and is_inexact(x) for x in leaves)
    rounded = {"rounded": levelled_summary(leaves)} if is_computed else {}
    return {"digest": digest(leaves, is_by_value=True), **rounded}


def _is_same_program(old: Record, new: Record, is_here: bool) -> bool:
    """Whether two traces differ at most in names, in rounding and in how they are lowered."""
    has_same_text = all(old[part] == new[part] for part in ("operations", "numbers"))
    return has_same_text and distance(old["arrays"], new["arrays"]) <= tolerance_for(is_here)


def _is_reworded(old: Record, new: Record, traces_alike: bool) -> bool:
    """Whether two programs that are not the same, but agree on one input, should agree on all."""
    if old["operations"] == new["operations"]:  # so a number was changed
        return False
    if not traces_alike:  # another version of a library writes the same function in other words
        return True
    has_same_arrays = distance(old["arrays"], new["arrays"]) <= _TOLERANCE_HERE
    return old["branches"] == new["branches"] and (has_same_arrays or not new["branches"])


def _shapes(job: Job) -> str:
    parts = []
    for group in job.groups:
        state, constants = group.types
        parts += [str(group.members.tolist()), *group.roles.each]
        for named in (state.arrays, optimizer_types(job, group), constants.arrays):
            parts += [f"{name} {describe(named[name])}" for name in sorted(named)]
    return ", ".join(parts)


def _reals(array: jax.Array) -> np.ndarray:
    values = to_host(array).reshape(-1)
    return np.concatenate([values.real, values.imag]) if np.iscomplexobj(values) else values


def _side_by_side(old: Record, new: Mapping[str, object]) -> list[tuple[str, Any, Any]]:
    return [(name, old.get(name), new.get(name)) for name in {**old, **new}]
