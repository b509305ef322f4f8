"""Dropout and batch norm: on while members train, off while they are scored."""

import math
import re
from collections.abc import Callable, Sequence, Set

from abreast.checks._graph import Operation
from abreast.checks._traces import LossTrace
from abreast.checks._weights import Role
from abreast.programs import inner_jaxprs, own_outputs
from abreast.trees import is_inexact

# Flax, Equinox and Haiku draw a mask, or average over a batch, only in training mode.
_DROPOUT = re.compile(r"(.*\.)?(_?dropout|Dropout\.\w+|dot_product_attention_weights)")
_BATCH_NORM = re.compile(r"BatchNorm\.\w+")
_NOT_OF_A_LAYER = {"weights", "state", "params", "batch_stats", "value"}


def check_layers_train(
    traced: LossTrace, roles: Sequence[Role], moving: Callable[[], Set[int]]
) -> None:
    """Refuses a loss that leaves dropout or batch norm off, unless it says so or they are frozen.

    `moving()` gives the weights that a gradient reaches and the optimizer then changes.
    """
    weights = {i for i, role in enumerate(roles) if role == "weight"}
    settled = {(run.purpose, run.path) for run in traced.layers if run.training is not None}
    for run in traced.layers if weights else ():
        if (run.purpose, run.path) in settled or run.weights is None:
            continue
        if run.weights <= weights and run.weights <= moving():
            raise ValueError(
                f"`loss` runs {run.purpose} at {run.path!r} of member {traced.kind.members[0]} in "
                "inference mode, so it has no part in training. Write `outputs, model = "
                "model.apply(inputs, key, training=True)` and return (loss, model); or, to keep it "
                "off, say `training=False` there."
            )


def check_statistics_are_kept(
    traced: LossTrace, roles: Sequence[Role], moving: Callable[[], Set[int]]
) -> None:
    """Refuses a loss that works out a layer's new statistics, and does not give them back."""
    graph, paths = traced.graph, traced.kind.structure.paths
    unchanged = [i for i in _floating_state(traced) if roles[i] == "frozen"]
    read = [i for i in unchanged if graph.inputs[i].users]
    if not read or not (_batch_averages(traced) or any(_trained(traced))):
        return
    for i in (i for i in read if not _reaches_a_result(traced, i)):
        layer = _layer_of(paths[i])
        own = {j for j, path in enumerate(paths) if _layer_of(path) == layer}
        if (weights := own - set(_floating_state(traced))) and weights.isdisjoint(moving()):
            continue  # the layer is frozen
        raise ValueError(
            f"`loss` works out a new value for {paths[i]} of member {traced.kind.members[0]}, but "
            "does not give it back, so inference would use the first one. Return (loss, member) "
            "with the new state; or, to keep the old, run that layer in inference mode."
        )


def batch_statistics(traced: LossTrace, roles: Sequence[Role]) -> list[int]:
    """The positions of the running statistics, if one example would give them no variance."""
    changed = [i for i in _floating_state(traced) if roles[i] == "state"]
    found = [i for i in changed if traced.graph.outputs[i].sources & traced.batch]
    counts = map(_count_of_terms, _batch_averages(traced) if found else ())
    return found if traced.examples > 1 and traced.examples in counts else []


def check_scores_in_inference_mode(traced: LossTrace) -> None:
    if layers := layers_in_training_mode(traced):
        raise ValueError(
            f"Members are scored by `loss`, which runs {' and '.join(layers)} in training mode, so "
            "their scores would not be those of inference. Give `loss` a parameter "
            "`training=True` and pass it on to the model: it gets False when it scores. Or give a "
            "`validation_loss` of its own."
        )


def layers_in_training_mode(traced: LossTrace) -> list[str]:
    draws = (each for each in traced.graph.operations if each.name == "random_bits")
    found = {*_trained(traced), *("Dropout" for each in draws if each.is_made_by(_DROPOUT))}
    return sorted(found | {"BatchNorm"} if _batch_averages(traced) else found)


def _trained(traced: LossTrace) -> set[str]:
    return {run.purpose for run in traced.layers if run.training is True}


def _batch_averages(traced: LossTrace) -> list[Operation]:
    sums = (each for each in traced.graph.operations if each.name == "reduce_sum")
    return [each for each in sums if each.is_made_by(_BATCH_NORM)]


def _count_of_terms(total: Operation) -> int:
    return math.prod(total.inputs[0].shape[axis] for axis in total.eqn.params["axes"])


def _floating_state(traced: LossTrace) -> list[int]:
    pairs = enumerate(zip(traced.kind.arrays, traced.kind.structure.is_state, strict=True))
    return [i for i, (x, flag) in pairs if is_inexact(x) and (flag or i in traced.collections)]


def _reaches_a_result(traced: LossTrace, position: int) -> bool:
    """Whether any output but the array itself depends on that input."""
    graph, inputs = traced.graph, range(len(traced.program.invars))
    reached = [position in output.sources for output in graph.outputs]
    if any(any(inner_jaxprs(user.eqn)) for user in graph.inputs[position].users):
        reached = own_outputs(traced.program, [i == position for i in inputs])  # sees into loops
    return any(flag for i, flag in enumerate(reached) if i != position)


def _layer_of(path: str) -> list[str]:
    """What a layer's weights and its state have in common, in abreast's paths and in Flax's."""
    return [word for word in re.findall(r"\w+", path) if word not in _NOT_OF_A_LAYER][:-1]
