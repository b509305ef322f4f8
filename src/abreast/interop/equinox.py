"""Equinox modules as members. Loaded when one is first seen."""

from abreast.support import needs_extra
from abreast.trees import NodeRules, register_node

with needs_extra("equinox", "Working with Equinox"):
    import equinox as eqx

register_node(eqx.Module, NodeRules())
register_node(eqx.nn.StateIndex, NodeRules(is_state=lambda key: True))
register_node(eqx.nn.State, NodeRules(is_state=lambda key: True))
