"""Equinox modules as members. Loaded when one is first seen."""

import jax

from abreast.mapping import Members
from abreast.support import needs_extra
from abreast.trees import INFERENCE_MODES, NodeRules, PyTree, in_inference_mode, register_node

with needs_extra("equinox", "Working with Equinox"):
    import equinox as eqx


def _for_inference(module: eqx.Module) -> PyTree:
    """Equinox's own switch does not see the modules inside a `Members`."""

    def is_members(node: object) -> bool:
        return isinstance(node, Members)

    def switched(node: PyTree) -> PyTree:
        return in_inference_mode(node) if is_members(node) else node

    return jax.tree.map(switched, eqx.nn.inference_mode(module), is_leaf=is_members)


INFERENCE_MODES[eqx.Module] = _for_inference
register_node(eqx.Module, NodeRules())
register_node(eqx.nn.StateIndex, NodeRules(is_state=lambda key: True))
register_node(eqx.nn.State, NodeRules(is_state=lambda key: True))
