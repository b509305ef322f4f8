"""How one layer runs: its inputs are checked, `forward` is called, and errors get its path."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from abreast.nn.core._backward import run_with_backward
from abreast.nn.core._context import Context, ShapeTrace
from abreast.nn.core._declaring import declare
from abreast.nn.core._errors import LayerError, layer_error
from abreast.nn.core._frames import Arrays, Frame
from abreast.nn.core._scope import Scope
from abreast.nn.core._settings import LayerSettings
from abreast.nn.core._shapes import run_for_shapes, shapes_only
from abreast.trees import PyTree, as_key, is_array, model_call

# State of this name sums over one call of a model, and starts each call from zero.
BALANCE_LOSS = "balance_loss"


class Runnable(LayerSettings):
    """The part of `Layer` that a `Model` needs: running on given arrays."""

    n_in = 1
    n_out = 1

    def forward(self, scope: Scope, x: PyTree) -> PyTree:
        """Computes the layer's output. Every layer defines this method.

        Args:
            scope: gives weights, state and keys, and runs sublayers.
            x: the packed input.

        Returns:
            The packed output.
        """
        raise NotImplementedError(f"{type(self).__name__} must define forward(self, scope, x).")

    def backward(self, scope: Scope, x: PyTree, y: PyTree, grad: PyTree) -> tuple[PyTree, Arrays]:
        """An optional custom gradient, which returns that of `x` and a dict with the weights'.

        The scope has the weights, the state and the draws that `forward` had.

        Args:
            scope: as for `forward`.
            x: the packed input.
            y: the packed output.
            grad: the cotangent of `y`.

        Returns:
            A tree like `x`, and a gradient or None for each weight that `forward` asked for.
        """
        raise NotImplementedError(f"{type(self).__name__} is differentiated by JAX.")

    def pure_fn(
        self,
        x: PyTree,
        weights: Arrays,
        state: Arrays,
        key: ArrayLike | None = None,
        training: bool | None = None,
    ) -> tuple[PyTree, Arrays]:
        """Runs the layer with the given weights and state, and returns its output and new state.

        Args:
            x: the packed input.
            weights: by path, as in `Model.weights`.
            state: by path, as in `Model.state`.
            key: a seed or a key, if any layer draws.
            training: as for `Model.apply`.

        Returns:
            The packed output, and all of the state, changed or not.
        """
        state = {
            path: jnp.zeros_like(value) if path.rpartition("/")[2] == BALANCE_LOSS else value
            for path, value in state.items()
        }
        frame = Frame(weights, state, None if key is None else as_key("rng", key))
        if any(map(_is_numpy, jax.tree.leaves(x))):  # so that layers see what they would in a jit
            x = jax.tree.map(lambda leaf: jnp.asarray(leaf) if _is_numpy(leaf) else leaf, x)
        shapes = ShapeTrace() if shapes_only.value else None
        with model_call(weights, training):
            y = Context(False if training is None else training, shapes, frame, self).run_root(x)
        return y, {**state, **frame.written}

    def output_signature(self, x: PyTree = (), training: bool = False) -> PyTree:
        """The shapes and dtypes of the output for inputs like `x`.

        Args:
            x: the packed input, as arrays or `jax.ShapeDtypeStruct`s.
            training: whether to trace in training mode.

        Returns:
            The packed output, as `jax.ShapeDtypeStruct`s.
        """
        return declare(self, x, training).output_signature

    def __call__(
        self, x: PyTree = (), rng: ArrayLike | None = None, training: bool | None = None
    ) -> PyTree:
        """Runs a layer that has no weights and no state.

        Args:
            x: the packed input.
            rng: a seed or a key, if it draws.
            training: as for `Model.apply`.

        Returns:
            The packed output.
        """
        return self.pure_fn(x, {}, {}, rng, training)[0]

    def _first_starved(self, available: int) -> tuple["Runnable", int] | None:
        """Given too few inputs, the sublayer that would run short, and how many it would get."""
        return None

    def _run(self, context: Context, x: PyTree) -> PyTree:
        x = self._checked_input(context, x)
        try:
            if context.shapes is not None:
                y = run_for_shapes(context, context.shapes, self.forward, x)
            elif type(self).backward is Runnable.backward:
                y = self.forward(Scope(context), x)
            else:
                y = run_with_backward(context, self.forward, self.backward, x)
            if self.n_out == 1:
                return y
            if not isinstance(y, tuple | list) or len(y) != self.n_out:
                raise ValueError(f"n_out is {self.n_out}, but it gave {_count(y)}.")
            return tuple(y)
        except LayerError:
            raise
        except Exception as error:
            raise layer_error(self, context.path, x, error) from error

    def _checked_input(self, context: Context, x: PyTree) -> PyTree:
        if self.n_in == 1:
            return x
        if _count(x) == self.n_in:
            return tuple(x)
        layer, count = self, _count(x)
        while count < layer.n_in and (starved := layer._first_starved(count)):
            layer, count = starved
        cause = f"It takes {layer.n_in} inputs, but gets {count}."
        if layer is not self:
            cause += f" The {type(self).__name__} around it needs {self.n_in}, and got {_count(x)}."
        raise layer_error(layer, context.paths.get(layer) or context.path, x, cause)


def _is_numpy(value: object) -> bool:
    return isinstance(value, np.ndarray) and is_array(value)


def _count(packed: PyTree) -> int:
    return len(packed) if isinstance(packed, tuple | list) else 1
