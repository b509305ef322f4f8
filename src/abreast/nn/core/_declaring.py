"""Finding a layer's arrays by tracing it on shapes."""

import contextlib
from typing import NamedTuple

import jax

from abreast.nn.core._context import Context, MemberTrace, ShapeTrace
from abreast.nn.core._frames import Declarations, DeclaringFrame, Request
from abreast.nn.core._settings import LayerSettings
from abreast.trees import PyTree, flatten, signature, static_key


class Declared(NamedTuple):
    requests: list[Request]
    input_signature: PyTree
    output_signature: PyTree
    asked: list[Request]  # in order, with repeats


def declare(
    layer: LayerSettings,
    x: PyTree,
    training: bool,
    fold_constants: bool = False,
    member_traces: list[MemberTrace] | None = None,
) -> Declared:
    structure, arrays = flatten(x)
    types = [jax.ShapeDtypeStruct(*signature(array)[:2]) for array in arrays]
    shapes, outputs = ShapeTrace(members=member_traces), []
    declared: Declarations = {}

    def run(blank: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
        shapes.blank = blank if fold_constants else None
        with jax.ensure_compile_time_eval() if fold_constants else contextlib.nullcontext():
            frame = DeclaringFrame({}, {}, None, declared=declared)
            y = Context(training, shapes, frame, layer).run_root(structure.build(arrays))
        y_structure, y_arrays = flatten(y)
        outputs.append(y_structure)
        return y_arrays

    output_types = jax.eval_shape(run, False, *types)
    signatures = structure.build(types), outputs[0].build(output_types)
    return Declared(list(declared.values()), *signatures, shapes.requests)


def declare_for_creation(layer: LayerSettings, x: PyTree) -> Declared:
    """In training mode, since what only training uses must exist too."""
    declared = declare(layer, x, training=True)
    initializers = {id(request.init): request.init for request in declared.requests}
    if any(map(_holds_tracer, initializers.values())):
        # An initializer built from jnp arithmetic has closed over a value of the trace.
        return declare(layer, x, training=True, fold_constants=True)
    return declared


def _holds_tracer(value: object) -> bool:
    found = []
    static_key(value, lambda part: found.append(isinstance(part, jax.core.Tracer)))
    return any(found)
