"""Equinox modules as members. Loaded when one is first seen."""

import equinox as eqx

from abreast.trees import NodeRules, register_node

register_node(eqx.Module, NodeRules())
register_node(eqx.nn.StateIndex, NodeRules(is_state=lambda key: True))
register_node(eqx.nn.State, NodeRules(is_state=lambda key: True))
