"""Linen layers inside a map. Loaded once Linen has been imported."""

from flax.linen import module

from abreast.trees import NAMES_LAYERS_IN_TURN

NAMES_LAYERS_IN_TURN.append(lambda: module._context.module_stack[-1] is not None)
