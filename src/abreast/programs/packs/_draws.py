"""Rules for keys and random bits. Each depends only on its key and its flat position."""

from collections.abc import Hashable

from jax.extend.core import JaxprEqn

from abreast.programs._jaxprs import shape_of
from abreast.programs.packs._padding import is_ragged
from abreast.programs.packs._rule import Arrays, Rule, Site, as_it_is, settings
from abreast.programs.passes import bits_at, draws_by_position, keys_at


def _draw_key(eqn: JaxprEqn) -> Hashable:
    return settings(eqn, "shape") if draws_by_position(eqn) else None


def _draw(site: Site) -> Arrays:
    """Bits, or for a split new keys."""
    (keys,), params = site.operands, site.eqn.params
    axes = site.result_sizes()[keys.ndim :]
    if not any(map(is_ragged, axes[1:])):
        return site.bind(keys, shape=site.padding.shape(axes))
    positions = site.padding.flat_positions(axes)
    if "bit_width" in params:
        return [bits_at(keys, positions, params["bit_width"])]
    return [keys_at(keys, positions)]


def _fold_in_key(eqn: JaxprEqn) -> Hashable:
    keys, numbers = map(shape_of, eqn.invars)
    spread = tuple((a < b, a > b) for a, b in zip(keys, numbers, strict=False))
    return spread if draws_by_position(eqn) else None


# A map inside the program has put its own primitives in place of JAX's.
_WITH_STAND_INS = {
    "random_bits": Rule(_draw_key, _draw),
    "random_split": Rule(_draw_key, _draw),
    "random_fold_in": Rule(_fold_in_key, as_it_is),
}
RULES = {
    **_WITH_STAND_INS,
    **{f"abreast_{name}": rule for name, rule in _WITH_STAND_INS.items()},
    **dict.fromkeys(["random_wrap", "random_unwrap"], Rule(settings, as_it_is)),
}
