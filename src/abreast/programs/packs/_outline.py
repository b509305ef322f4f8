"""A program's outline: what is left without its sizes, its numbers and its elementwise work."""

import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import jax
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, primitives

from abreast.programs._jaxprs import Atom, inline_jits, pruned, shape_of, type_of
from abreast.programs._primitives import ELEMENTWISE, WITHOUT_DERIVATIVE
from abreast.programs._users_rules import library_rule
from abreast.programs.packs import _arithmetic, _control, _derivatives, _draws, _indexing, _moves
from abreast.programs.packs._rule import UNPADDED, Rule, settings
from abreast.support import is_symbolic
from abreast.trees import is_inexact_type, is_key, static_key

RULES = (
    _arithmetic.RULES
    | _moves.RULES
    | _draws.RULES
    | _indexing.RULES
    | _control.RULES
    | _derivatives.RULES
)
_LONGEST_STRETCH = 100  # stretches are merged by recursion, so a longer one is cut


class Step(NamedTuple):
    """An equation that all kinds of a pack have, at the same place.

    Attributes:
        activation: for a library's function of one array, such as `relu`, its derivative rule.
    """

    eqn: JaxprEqn
    rule: Rule
    inner: Sequence["Outline"]
    key: Hashable
    activation: Hashable = None


class Node(NamedTuple):
    """A value of a program.

    Attributes:
        signature: equal for values that one operation can give. For an input or the result of a
            step, it is their number.
        name: equal for values that are worked out in the same way from the same ones.
        moved_by: a bit for each input or result of a step whose derivative reaches it.
        depth: the elementwise operations since a step.
        step: the elementwise equation that gives it, if any.
    """

    signature: Hashable
    name: int
    moved_by: int = 0
    depth: int = 0
    step: Step | None = None


class Outline:
    """Programs with equal keys can be packed.

    Attributes:
        obstacle: why it can be packed with no other, if so.
        steps: its equations, but for the elementwise ones.
        nodes: for each variable, where its value comes from.
        named: a variable for each name of a node.
    """

    def __init__(self, program: Jaxpr, is_differentiated: bool) -> None:
        self.program, self.is_differentiated = program, is_differentiated
        self.steps: list[Step] = []
        self.nodes: dict[Var, Node] = {}
        self.named: dict[int, Var] = {}
        self.obstacle: str | None = "has effects, such as printing" if program.effects else None
        self._leaves = 0
        if self.obstacle is None:
            flat = inline_jits(program)
            self.program = pruned(flat, flat.outvars)
            self._add_leaves(self.program.invars)
            for eqn in self.program.eqns:
                self._add(eqn)

    @functools.cached_property
    def key(self) -> Hashable:
        if self.obstacle:
            return self
        inputs, outputs = self.program.invars, self.program.outvars
        results = tuple((self._use(atom), type_of(atom).weak_type) for atom in outputs)
        return tuple(map(_type_key, inputs)), tuple(step.key for step in self.steps), results

    def node(self, atom: Atom) -> Node:
        if not isinstance(atom, Literal):
            return self.nodes[atom]
        is_number = not (shape_of(atom) or is_key(atom.aval))
        signature = "literal", None if is_number else static_key(atom.val)
        return Node(signature, hash(signature))

    @functools.cached_property
    def form(self) -> Hashable:
        """Among outlines with one key, equal for those with the same elementwise work."""
        steps = [*self.steps, *(node.step for node in self.nodes.values() if node.step)]
        return frozenset(self.named), *(inner.form for step in steps for inner in step.inner)

    @property
    def fits_any_shape(self) -> bool:
        """For a program of arrays of one shape: whether none of its work depends on that shape."""
        calls = (node.step for node in self.nodes.values() if node.step and node.step.inner)
        return not (self.obstacle or self.steps) and all(step.activation for step in calls)

    def sizes(self) -> Iterator[int]:
        """The length of every axis and loop, in one order for all outlines with one key."""
        for atom in (*self.program.invars, *self.program.outvars):
            yield from shape_of(atom)
        for step in self.steps:
            for atom in (*step.eqn.invars, *step.eqn.outvars):
                yield from shape_of(atom)
            if step.eqn.primitive is primitives.scan_p:
                yield step.eqn.params["length"]
            for outline in step.inner:
                yield from outline.sizes()

    def _add_leaves(self, variables: Sequence[Var]) -> None:
        self._check(variables)
        for var in variables:
            number, self._leaves = self._leaves, self._leaves + 1
            is_moved = self.is_differentiated and is_inexact_type(var.aval)
            self.nodes[var] = Node(number, number, is_moved << number)

    def _check(self, variables: Sequence[Var]) -> None:
        for aval in map(type_of, variables):
            if type(aval) is not ShapedArray or is_symbolic(*aval.shape):
                self.obstacle = f"has a value of type {aval}"
            elif any(aval.sharding.spec) or aval.mat.varying:
                self.obstacle = "has a value that is split over devices"

    def _add(self, eqn: JaxprEqn) -> None:
        self._check(eqn.outvars)
        if self.obstacle:
            return
        rule, key = RULES.get(eqn.primitive.name), None
        if rule is not None and _suits_its_rule(eqn):
            key = rule.key(eqn)
        if rule is None or key is None:
            rule = UNPADDED
        inner = [Outline(body, self.is_differentiated) for body in rule.inner(eqn)]
        self.obstacle = next(filter(None, (each.obstacle for each in inner)), None)
        operands = list(map(self.node, eqn.invars))
        if _is_elementwise(eqn):
            self._add_node(Step(eqn, rule, inner, None), operands)
            return
        if _is_elementwise_call(eqn, inner) and (derivative := library_rule(eqn)) is not None:
            activation = derivative if len(operands) == 1 else None
            self._add_node(Step(eqn, rule, inner, None, activation), operands)
            return
        key = UNPADDED.key(eqn) if rule is UNPADDED else key
        types = tuple(map(self._use, eqn.invars)), tuple(map(_type_key, eqn.outvars))
        keys = tuple(each.key for each in inner)
        self.steps.append(Step(eqn, rule, inner, (eqn.primitive, eqn.ctx, key, types, keys)))
        self._add_leaves(eqn.outvars)

    def _add_node(self, step: Step, operands: Sequence[Node]) -> None:
        eqn, (result,) = step.eqn, step.eqn.outvars
        uses = tuple((self._use(atom), spread_axes(atom, result)) for atom in eqn.invars)
        how = step.inner[0].key if step.inner else settings(eqn, "shape")
        signature = eqn.primitive, eqn.ctx, how, uses
        name = hash((signature, *(node.name for node in operands)))
        while name in self.named:  # as for `2 * x` and `3 * x`
            name += 1
        moved_by = 0
        if is_inexact_type(result.aval) and eqn.primitive.name not in WITHOUT_DERIVATIVE:
            moved_by = functools.reduce(int.__or__, (node.moved_by for node in operands), 0)
        depth = 1 + max(node.depth for node in operands)
        self.named[name] = result
        self.nodes[result] = Node(signature, name, moved_by, depth % _LONGEST_STRETCH, step)
        if depth == _LONGEST_STRETCH:
            kept = eqn.replace(invars=[result], outvars=[])
            self.steps.append(Step(kept, _WORKED_OUT, (), self._use(result)))

    def _use(self, atom: Atom) -> Hashable:
        """With the same derivatives reaching a value in all kinds, none gets a zero for nothing."""
        return _type_key(atom), self.node(atom).moved_by


# A step that only has its operand worked out, which later ones then find done.
_WORKED_OUT = Rule(lambda eqn: (), lambda site: [])
# The other rules make new padding, or divide by a size.
_TAKE_ANY_ARRAY = frozenset({*_draws.RULES, *_control.RULES, *_derivatives.RULES})
_TAKE_KEYS = frozenset(
    {"broadcast_in_dim", "reshape", "transpose", "squeeze", "slice", "dynamic_slice", "unstack"}
)


def _suits_its_rule(eqn: JaxprEqn) -> bool:
    name, atoms = eqn.primitive.name, (*eqn.invars, *eqn.outvars)
    if name in _TAKE_ANY_ARRAY:
        return True
    has_keys = any(is_key(atom.aval) for atom in atoms)
    return not any(map(_must_keep_shape, atoms)) and (name in _TAKE_KEYS or not has_keys)


def _must_keep_shape(atom: Atom) -> bool:
    aval = type_of(atom)
    return aval.dtype == jax.dtypes.float0 or 0 in aval.shape


def _type_key(atom: Atom) -> Hashable:
    aval = type_of(atom)
    return aval.dtype, aval.shape if _must_keep_shape(atom) else aval.ndim


def spread_axes(operand: Atom, result: Var) -> tuple[int, ...]:
    """Those along which an elementwise operation repeats the operand."""
    old, new = shape_of(operand), shape_of(result)
    return tuple(axis for axis in range(len(new)) if not old or old[axis] != new[axis])


def _is_elementwise(eqn: JaxprEqn) -> bool:
    if len(eqn.outvars) != 1 or not eqn.invars:
        return False
    shape = shape_of(eqn.outvars[0])
    if eqn.primitive is primitives.broadcast_in_dim_p:
        return not shape_of(eqn.invars[0])
    if eqn.primitive.name == "bitcast_convert_type":
        return shape_of(eqn.invars[0]) == shape
    return eqn.primitive.name in ELEMENTWISE


def _is_elementwise_call(eqn: JaxprEqn, inner: Sequence[Outline]) -> bool:
    if eqn.primitive is not primitives.custom_jvp_call_p or len(eqn.outvars) != 1:
        return False
    shapes = {shape_of(atom) for atom in eqn.invars} | {()}
    return (
        bool(eqn.invars and inner)
        and not inner[0].steps
        and shapes == {(), shape_of(eqn.outvars[0])}
    )
