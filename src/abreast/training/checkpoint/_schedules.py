"""An optimizer's updates over a whole run, in which a schedule shows.

The optimizer runs apart from training, on fixed gradients and on weights of one number each, so a
step costs next to nothing.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from abreast.training.checkpoint._digests import Summary, wave_and_squares
from abreast.training.run import History
from abreast.training.state import Named
from abreast.training.trace import Optimizer
from abreast.trees import PyTree, to_host

_STEPS_IN_A_CALL = 256
# No gradient shows a weight decay, a tiny one shows an epsilon, and a huge one shows a clip.
_GRADIENT_SCALES = 0.0, 1e-6, 1.0, 1e4
_GRADIENT_CYCLE = 1.0, -0.5, 2.0


@dataclasses.dataclass
class Schedule:
    """Follows one optimizer, as far as it is asked to.

    Attributes:
        weights: a member's, as optax holds them.
        hyper: for each name, the values of a few members.
        count_steps: gives the updates that a member has had, at most, in a run that far along.
    """

    optimizer: Optimizer
    weights: PyTree
    hyper: Named
    count_steps: Callable[[History], int]

    def __post_init__(self) -> None:
        self._position: tuple[int, PyTree, np.ndarray] | None = None

    def summaries(self, steps: int) -> list[Summary]:
        """For each scale of gradient and each member, one of the sizes of that many updates."""
        if self._position is None or self._position[0] > steps:
            self._position = 0, self._program[1], np.zeros(2)
        while True:
            start, state, sums = self._position
            state, sizes = self._program[0](state, np.uint32(start))
            sums = sums + wave_and_squares(to_host(sizes)[:, : steps - start].astype(float), start)
            if steps - start <= _STEPS_IN_A_CALL:
                return [[[total, squares**0.5]] for total, squares in sums.tolist()]
            self._position = start + _STEPS_IN_A_CALL, state, sums

    @functools.cached_property
    def _program(self) -> tuple[Callable[..., PyTree], PyTree]:
        """A function that takes the next steps, and the state before the first."""
        members = max(map(len, self.hyper.values()), default=1)
        try:
            pairs = list(itertools.product(_GRADIENT_SCALES, range(members)))
            return self._compiled(lambda weight: (1,) * weight.ndim, pairs)
        except Exception:  # it depends on the true shapes, as one that holds a mask does
            return self._compiled(np.shape, [(_GRADIENT_SCALES[-1], 0)])

    def _compiled(
        self, shape_for: Callable[[jax.Array], tuple[int, ...]], pairs: list[tuple[float, int]]
    ) -> tuple[Callable[..., PyTree], PyTree]:
        """Each of `pairs` is a scale of gradient and a member, and is run by itself."""
        scales, rows = zip(*pairs, strict=True)
        cases = np.float32(scales), {name: x[list(rows)] for name, x in self.hyper.items()}

        def filled(value: jax.typing.ArrayLike) -> PyTree:
            return jax.tree.map(lambda w: jnp.full(shape_for(w), value, w.dtype), self.weights)

        def start(scale: jax.Array, hyper: Named) -> PyTree:
            return jax.tree.map(jnp.asarray, self.optimizer.init(filled(1), hyper))

        def advance(state: PyTree, first: jax.Array, scale: jax.Array, hyper: Named) -> PyTree:
            def step(state: PyTree, number: jax.Array) -> PyTree:
                cycle = jnp.array(_GRADIENT_CYCLE, np.float32)
                gradient = filled(scale * cycle[number % len(cycle)])
                updates, new = self.optimizer.step(gradient, state, filled(1), hyper)
                sizes = [jnp.abs(x).astype(np.float32).sum() for x in jax.tree.leaves(updates)]
                new = jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), new, state)
                return new, jnp.array(sizes).sum()

            return jax.lax.scan(step, state, first + jnp.arange(_STEPS_IN_A_CALL, dtype=np.uint32))

        def advance_all(states: PyTree, first: jax.Array) -> PyTree:
            # Not `vmap`, since an optimizer may hold what has no batching rule.
            return jax.lax.map(lambda each: advance(each[0], first, *each[1]), (states, cases))

        states = jax.jit(lambda: jax.lax.map(lambda each: start(*each), cases))()
        return jax.jit(advance_all).lower(states, np.uint32(0)).compile(), states
