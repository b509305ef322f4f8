"""Running the members of a blend on new examples, as the search ran them, in bounded memory."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from abreast.checks import mixes_examples
from abreast.mapping import Members
from abreast.mapping import map as map_members
from abreast.programs import Staged, own_outputs, profile, stage
from abreast.searching._form import Form, by_path, made_up
from abreast.support import check_integers_fit, guessed, is_symbolic
from abreast.training.data import as_numeric, is_stream
from abreast.training.trace import Predict
from abreast.trees import Kind, PyTree, in_inference_mode, kinds_of, signature

_ADVICE = "Give `batch` in the form of the search's data, such as (x, None)."
_BLOCK_BYTES_ON_CPU, _BLOCK_BYTES_ELSEWHERE = 1 << 25, 1 << 30
_SMALLEST_BLOCK = 32

Reduce = Callable[[jax.Array], jax.Array]


class Needs(NamedTuple):
    """What `predict` needs for batches of one form.

    Attributes:
        paths: of the arrays in a batch that its outputs depend on.
        example_bytes: the scratch for one example, of all members together.
    """

    paths: frozenset[str]
    example_bytes: int


class Predictor:
    """The members with their `predict`. `form` is None for a blend that release 0.2.0 stored."""

    def __init__(self, members: Members, predict: Predict, form: Form | None) -> None:
        self.members, self.form, self._predict = members, form, predict
        # These are by the form of a batch, so that only the first call pays for their traces.
        self._needs: dict[str, Needs] = {}
        self._mixes: dict[str, bool] = {}

    def __call__(self, given: PyTree, reduce: Reduce) -> PyTree:
        """For a batch or a stream of them, the outputs with `reduce` of their member axis."""
        if not self._is_stream(given):
            return self._of_batch(self._checked("batch", given), reduce)
        # A loader may refill its buffers, so each batch is finished before the next is read.
        parts = [
            jax.block_until_ready(self._of_batch(self._checked(f"batch[{number}]", batch), reduce))
            for number, batch in enumerate(given)
        ]
        if not parts:
            raise ValueError("`batch` is a stream with no batches. Was it read before?")
        return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *parts)

    def of_member(self, member: PyTree, batch: PyTree) -> PyTree:
        return self._predict(in_inference_mode(member), batch)

    def traces(self, batch: PyTree) -> list[tuple[Kind, Staged]]:
        """That of one member of each kind. Its first inputs are the arrays of `batch`."""

        def row(stacked: jax.Array) -> jax.ShapeDtypeStruct:
            shape, dtype, is_weak = signature(stacked)
            return jax.ShapeDtypeStruct(shape[1:], dtype, weak_type=is_weak)

        def traced(kind: Kind) -> Staged:
            def outputs(batch: PyTree, arrays: PyTree) -> PyTree:
                return self.of_member(kind.structure.build(arrays), batch)

            return stage(outputs, batch, kind.map_stacked(row))

        return [(kind, traced(kind)) for kind in kinds_of(self.members)]

    def _is_stream(self, given: PyTree) -> bool:
        """A list may be batches, or one batch such as [x, y]. The search's data tells which."""
        if type(given) is list and any(item is None for item in given):
            return False
        if type(given) is not list or not given or self.form is None:
            return is_stream("batch", given, is_cut=True)
        shapes = {path: np.shape(leaf)[1:] for path, leaf in by_path(given).items()}
        known = self.form.example_shapes()
        if not shapes.keys() <= known.keys():
            return True
        return len(set(shapes.values())) == 1 < len({known[path] for path in shapes})

    def _checked(self, argument: str, batch: PyTree) -> PyTree:
        """With arrays for its tables, whose columns are put in the order of the search's."""
        if self.form and hasattr(batch, "__array__") and "" not in self.form.example_shapes():
            batch = self._as_inputs(argument, batch, self.form)
        batch = as_numeric(argument, batch, self.form.columns if self.form else None)
        arrays, known = by_path(batch), self.form.example_shapes() if self.form else {}
        for path, array in arrays.items():
            if np.ndim(array) and np.shape(array) == known.get(path) and path in self._inputs:
                raise ValueError(
                    f"{argument}{path} has shape {known[path]}, which is that of one example of "
                    "the search's data. Give it an axis of examples, as x[None] does."
                )
        for path in sorted(self._needs_for(batch).paths):
            check_integers_fit(argument + path, arrays[path])
        return batch

    @functools.cached_property
    def _inputs(self) -> frozenset[str]:
        """The paths of the arrays in the search's data that `predict` reads, if that is known."""
        assert self.form is not None
        with contextlib.suppress(Exception):  # it may need the data's own class
            return self._needs_for(self.form.shapes(2)).paths
        return frozenset()

    def _as_inputs(self, argument: str, array: PyTree, form: Form) -> PyTree:
        """A batch of the search's form, with a bare array as the only one that `predict` reads."""
        shapes, paths = form.shapes(2), self._inputs
        if [len(by_path(shapes)[path].shape) for path in paths] != [np.ndim(array)]:
            raise ValueError(
                f"`{argument}` is one array of shape {np.shape(array)}, but the examples of the "
                f"search have the shapes {form.example_shapes()}. {_ADVICE}"
            )
        return jax.tree.map_with_path(
            lambda path, _: array if jax.tree_util.keystr(path) in paths else None, shapes
        )

    def _needs_for(self, batch: PyTree) -> Needs:
        if (key := _key(batch)) not in self._needs:
            with _advising():
                traces = self.traces(batch)
            if self.form is None and hasattr(batch, "shape"):
                self._check_follows_examples(batch, traces[0][1])
            self._needs[key] = _needs(traces, batch)
        return self._needs[key]

    def _check_follows_examples(self, array: jax.Array, staged: Staged) -> None:
        """A `predict` that wants (x, y) takes the first row of a bare array for x."""
        longer = []
        with contextlib.suppress(Exception):  # it may take only one number of examples
            like = jax.ShapeDtypeStruct((array.shape[0] + 1, *array.shape[1:]), array.dtype)
            longer = jax.tree.leaves(self.traces(like)[0][1].result)
        for output, other in zip(jax.tree.leaves(staged.result), longer, strict=False):
            if output.shape[:1] == other.shape[:1]:
                raise ValueError(_not_one_for_each(output.shape))

    def _of_batch(self, batch: PyTree, reduce: Reduce) -> PyTree:
        size = self._block_size(batch)
        whole = functools.partial(self._reduced, reduce=reduce)
        arrays = jax.device_put(batch)  # as `predict` had them in the search
        return whole(arrays) if size is None else _in_blocks(whole, arrays, size)

    def _reduced(self, batch: PyTree, reduce: Reduce) -> PyTree:
        with _advising():
            outputs = map_members(lambda member: self.of_member(member, batch), self.members)
        lengths = [array.shape[:1] for array in jax.tree.leaves(batch)]
        for output in jax.tree.leaves(outputs):
            if output.shape[1:2] not in lengths:
                raise ValueError(_not_one_for_each(output.shape[1:]))
        return jax.tree.map(reduce, outputs)

    def _block_size(self, batch: PyTree) -> int | None:
        """How many examples run at once, or None if all do."""
        arrays = jax.tree.leaves(batch)
        lengths = {np.shape(array)[:1] for array in arrays}
        if len(lengths) != 1 or not (length := lengths.pop()) or is_symbolic(*length):
            return None
        if any(isinstance(x, jax.Array) and any(jax.typeof(x).sharding.spec) for x in arrays):
            return None  # an explicit sharding spreads the examples, and forbids slices of them
        budget = _BLOCK_BYTES_ON_CPU if jax.default_backend() == "cpu" else _BLOCK_BYTES_ELSEWHERE
        size = max(budget // self._needs_for(batch).example_bytes, _SMALLEST_BLOCK)
        return None if length[0] <= size or self._mixes_examples(batch) else size

    def _mixes_examples(self, batch: PyTree) -> bool:
        if (key := _key(batch)) not in self._mixes:
            tried: dict[Hashable, bool] = {}
            self._mixes[key] = True
            # The caller may be tracing, and `predict` may take only one number of examples.
            with jax.core.eval_context(), contextlib.suppress(Exception):
                sample = made_up(batch, _SMALLEST_BLOCK)
                self._mixes[key] = any(
                    mixes_examples(self.of_member, kind.member(0), sample, tried)
                    for kind in kinds_of(self.members)
                )
        return self._mixes[key]


def scratch_bytes(staged: Staged, batch: PyTree) -> int:
    """Of the values in one of `Predictor.traces` that depend on its batch."""
    count = len(jax.tree.leaves(batch))
    is_of_batch = [place < count for place in range(len(staged.program.invars))]
    return profile(staged.program, is_of_batch).live_bytes


def _needs(traces: list[tuple[Kind, Staged]], batch: PyTree) -> Needs:
    def is_read(place: int, staged: Staged) -> bool:
        is_it = [other == place for other in range(len(staged.program.invars))]
        return any(own_outputs(staged.program, is_it))

    paths = enumerate(by_path(batch))
    read = (path for place, path in paths if any(is_read(place, staged) for _, staged in traces))
    total = sum(len(kind.members) * scratch_bytes(staged, batch) for kind, staged in traces)
    lengths = guessed(size for x in jax.tree.leaves(batch) for size in np.shape(x)[:1])
    return Needs(frozenset(read), max(total // max((1, *lengths)), 1))


def _key(batch: PyTree) -> str:
    """Equal for batches that differ only in their values, and in how many examples they have."""
    arrays = jax.tree.leaves(batch)
    types = [(np.shape(x)[1:], np.shape(x)[:1] == (0,), getattr(x, "dtype", None)) for x in arrays]
    return f"{jax.tree.structure(batch)} {types}"


def _in_blocks(fn: Callable[[PyTree], PyTree], batch: PyTree, size: int) -> PyTree:
    """The last block reaches back into the one before it, so that one program serves all."""
    examples = len(jax.tree.leaves(batch)[0])
    starts = np.minimum(np.arange(0, examples, size, dtype=np.int32), examples - size)

    def of_block(start: jax.Array) -> PyTree:
        return fn(jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, size), batch))

    def joined(blocks: jax.Array) -> jax.Array:
        flat = jax.lax.collapse(blocks[:-1], 0, 2)
        return jnp.concatenate([flat[: examples - size], blocks[-1]])

    return jax.tree.map(joined, jax.lax.map(of_block, starts))


def _not_one_for_each(shape: tuple[int, ...]) -> str:
    return f"`predict` gives shape {shape}, not one output for each example of `batch`. {_ADVICE}"


@contextlib.contextmanager
def _advising() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(_ADVICE)
        raise
