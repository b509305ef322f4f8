"""One member's optimizer, as both `fit` and `isolate` run it."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from abreast.training.state import ROW_OF, Named
from abreast.training.trace._hyper import accepted_names, explaining_traces
from abreast.trees import PyTree, describe, is_number

Transformation: TypeAlias = optax.GradientTransformation
OptimizerLike: TypeAlias = Transformation | Callable[..., Transformation]
# Extra arguments for an update.
Offer = Mapping[str, object]
_NEEDS_EACH_GRADIENT = (
    "`optimizer` reads axis 0 of a gradient as examples, as optax.contrib.dpsgd does, but it gets "
    "the gradient of a whole batch. Take each example's gradient in a step of your own, and use "
    "ab.iterate."
)


@dataclasses.dataclass(frozen=True, eq=False)
class Optimizer:
    """An optax transformation, or a factory of them that takes the hyperparameters in `names`."""

    given: OptimizerLike
    names: tuple[str, ...]

    def init(self, weights: PyTree, hyper: Named) -> optax.OptState:
        with self._explaining():
            made = self._made(hyper)
            try:
                state = made.init(weights)
            except ValueError as error:
                raise ValueError(
                    f"`optimizer` could not start: {error}\nIf it has a tree of labels or a mask, "
                    "give a function that makes one from the weights that it is handed, as in "
                    "`lambda weights: jax.tree.map_with_path(label, weights)`."
                ) from error
        if any(map(_is_lookahead, jax.tree.leaves(state, _is_lookahead))):
            raise TypeError(
                "`optimizer` uses optax.lookahead, whose weights are a pair of fast and slow ones "
                "and whose gradient is not, so it needs a loop of its own. Use ab.iterate."
            )
        if any(map(_is_private, jax.tree.leaves(state, _is_private))):
            raise TypeError(_NEEDS_EACH_GRADIENT)
        return state

    def start(self, weights: PyTree, hyper: Named) -> optax.OptState:
        """As `init`, but a Python number in the state gets the type that it will have."""
        state = self.init(weights, hyper)
        if not any(map(is_number, leaves := jax.tree.leaves(state))):
            return state
        later = jax.tree.leaves(jax.eval_shape(self.step, weights, state, weights, hyper)[1])
        pairs = zip(leaves, later, strict=True)
        typed = [jnp.full(like.shape, x, like.dtype) if is_number(x) else x for x, like in pairs]
        return jax.tree.unflatten(jax.tree.structure(state), typed)

    def step(
        self,
        gradient: PyTree,
        state: PyTree,
        weights: PyTree,
        hyper: Named,
        value: jax.Array | None = None,
        value_fn: Callable[[PyTree], jax.Array] | None = None,
    ) -> tuple[PyTree, optax.OptState]:
        """An update, for a loss that by default is the same at all weights.

        It offers what line searches and schedules ask for, then what Sophia and SAM do, then none.
        """
        loss = jnp.ones(()) if value is None else value
        fn = value_fn or (lambda _: loss)
        offers: list[Offer] = [
            {"value": loss, "grad": gradient, "value_fn": fn},
            {"value": loss, "obj_fn": fn},
            {"grad_fn": lambda weights, _step: jax.grad(fn)(weights)},
            {},
        ]
        return self.update(gradient, state, weights, hyper, offers)

    def update(
        self, gradient: PyTree, state: PyTree, weights: PyTree, hyper: Named, offers: list[Offer]
    ) -> tuple[PyTree, optax.OptState]:
        """Passes the first of `offers` that it takes."""
        refusals = []
        with self._explaining():
            made = self._made(hyper)
            for extra in offers:
                try:
                    updates, new_state = made.update(gradient, state, weights, **extra)
                except (TypeError, ValueError) as error:
                    if "keyword" not in str(error) and "obj_fn" not in str(error):
                        raise
                    refusals.append(error)
                    continue
                pairs = zip(*map(jax.tree.leaves, (updates, gradient)), strict=False)
                if any(np.ndim(update) == np.ndim(each) - 1 for update, each in pairs):
                    raise TypeError(_NEEDS_EACH_GRADIENT)
                return updates, new_state
        raise refusals[0]

    def original(self, hyper: Named) -> object:
        """The transformation for those values, without the wrapper that a search puts around it."""
        made = self._made(jax.tree.map(jnp.asarray, hyper))
        return getattr(made, "original", made)

    def _made(self, hyper: Named) -> optax.GradientTransformationExtraArgs:
        made = self.given
        if not is_transformation(made):
            made = made(**{name: hyper[name] for name in self.names})
        if not is_transformation(made):
            raise TypeError(f"`optimizer` must return an optax optimizer, not {describe(made)}.")
        return optax.with_extra_args_support(made)

    def _explaining(self) -> AbstractContextManager[None]:
        advice = "Scale a fixed schedule, as in `optax.adam(lambda step: rate * schedule(step))`"
        return explaining_traces("optimizer", self.names, advice)


def checked_optimizer(
    optimizer: OptimizerLike, names: Iterable[str] | None, taken: Sequence[str] = ()
) -> Optimizer:
    """`names` are those of `hyper`, if it is given, and the losses take those in `taken`."""
    is_factory = callable(optimizer) and not is_transformation(optimizer)
    if not is_transformation(optimizer) and (names is None or not is_factory):
        raise TypeError(
            f"`optimizer` must be an optax optimizer such as optax.adam(1e-3), but is "
            f"{describe(optimizer)}. A factory such as optax.adam needs `hyper`."
        )
    names = tuple(names or ())
    own = accepted_names(optimizer, names, taken) if is_factory else ()
    if unused := [n for n in names if n not in (*own, *taken) and not n.startswith(ROW_OF)]:
        fix = "must be a factory that takes it: pass optax.adam, not optax.adam(1e-3)"
        raise TypeError(
            f"Nothing takes hyper[{unused[0]!r}]. Either `optimizer` "
            f"{'needs a parameter of that name' if is_factory else fix}; or, in `fit`, `loss` "
            "needs it as a keyword-only parameter with no default."
        )
    return Optimizer(optimizer, own)


def is_transformation(value: object) -> bool:
    return hasattr(value, "init") and hasattr(value, "update")


def _is_private(node: object) -> bool:
    return isinstance(node, optax.contrib.DifferentiallyPrivateAggregateState)


def _is_lookahead(node: object) -> bool:
    return isinstance(node, optax.LookaheadState)
