"""`Layer`, and the two ways to make one from a function."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from abreast.nn.core._backward import run_with_backward
from abreast.nn.core._errors import LayerError, layer_error
from abreast.nn.core._initializing import create, declare, declare_for_creation, run_root
from abreast.nn.core._model import Model, signature_from_json
from abreast.nn.core._scope import Arrays, Call, Frame, Scope
from abreast.nn.core._settings import Description
from abreast.nn.core._shapes import in_fast_eval_shape, run_for_shapes
from abreast.storage import FilePath, read_tree, reading
from abreast.trees import PyTree, as_key, describe, flatten, is_array, is_inexact

# State of this name sums over one call of a model, and starts each call from zero.
BALANCE_LOSS = "balance_loss"


class Layer(Description):
    """An immutable description of a computation. It holds no arrays.

    A subclass lists its settings as annotated fields, which become the constructor along with a
    keyword `name`, and defines `forward`. Inputs and outputs are packed: `()` for none, the bare
    value for one, a tuple for more; `n_in` and `n_out` count them. Using one layer object twice
    shares its weights.

    >>> class Affine(Layer):
    ...     width: int
    ...
    ...     def forward(self, scope, x):
    ...         return x @ scope.weight("w", (x.shape[-1], self.width), jax.nn.initializers.ones)
    >>> Affine(2).init(jnp.ones(3))(jnp.ones(3)).tolist()
    [3.0, 3.0]
    """

    n_in = 1
    n_out = 1

    def forward(self, scope: Scope, x: PyTree) -> PyTree:
        """The layer's output."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(self, scope, x).")

    def backward(self, scope: Scope, x: PyTree, y: PyTree, grad: PyTree) -> tuple[PyTree, Arrays]:
        """Optional: the gradient of `x`, and a dict of the gradients of its weights by name.

        The scope has the weights, the state and the draws that `forward` had.
        """
        raise NotImplementedError(f"{type(self).__name__} is differentiated by JAX.")

    @property
    def sublayers(self) -> tuple["Layer", ...]:
        """The layers in its fields."""
        return tuple(child for _, child in self._children if isinstance(child, Layer))

    def init(self, x: PyTree = (), rng: Any = 0) -> Model:
        """A model for inputs like `x`: arrays or `jax.ShapeDtypeStruct`s. It traces only shapes."""
        if is_inexact(rng):
            raise ValueError(f"`rng` must be a seed or a key, not {describe(rng)}: init(x, rng).")
        declared = declare_for_creation(self, x)
        return Model(self, *create(declared.requests, rng), declared.input_signature)

    def init_from_file(self, path: FilePath, x: PyTree = None, weights_only: bool = False) -> Model:
        """A model with the arrays that `Model.save` wrote.

        Args:
            path: the file.
            x: an example input; by default, the signature in the file.
            weights_only: whether to start with fresh state, whatever the file has.
        """
        with reading(path) as file:
            if x is None:
                if not (saved := (file.index["notes"] or {}).get("input_signature")):
                    raise ValueError(f"{file.path} has no input signature, so give an example `x`.")
                x = signature_from_json(saved)
            requests, signature, *_ = declare_for_creation(self, x)
            shapes: dict[str, Arrays] = {"weights": {}, "state": {}}
            for r in requests:
                shapes[r.collection][r.path] = jax.ShapeDtypeStruct((*r.stack, *r.shape), r.dtype)
            if weights_only:
                shapes["state"] = create([r for r in requests if r.collection == "state"], 0)[1]
            like = Model(self, shapes["weights"], shapes["state"], signature)
            model: Model = read_tree(
                file, like, lambda p: not weights_only or p.startswith(".weights")
            )
        return model

    def pure_fn(
        self, x: PyTree, weights: Arrays, state: Arrays, key: Any = None, training: bool = False
    ) -> tuple[PyTree, Arrays]:
        """The output and the new state, as a pure function for `jit` and `grad`."""
        state = {
            path: jnp.zeros_like(value) if path.rpartition("/")[2] == BALANCE_LOSS else value
            for path, value in state.items()
        }
        frame = Frame(weights, state, None if key is None else as_key("rng", key))
        if any(map(_is_numpy, jax.tree.leaves(x))):  # so that layers see what they would in a jit
            x = jax.tree.map(lambda leaf: jnp.asarray(leaf) if _is_numpy(leaf) else leaf, x)
        y = run_root(self, Call(training, in_fast_eval_shape()), frame, x)
        return y, {**state, **frame.written}

    def output_signature(self, x: PyTree = (), training: bool = False) -> PyTree:
        """The shapes and dtypes of the output for inputs like `x`."""
        return declare(self, x, training).output_signature

    def __call__(self, x: PyTree = (), rng: Any = None, training: bool = False) -> PyTree:
        """Runs a layer that has no weights and no state."""
        return self.pure_fn(x, {}, {}, rng, training)[0]

    def _first_starved(self, available: int) -> tuple["Layer", int] | None:
        """Given too few inputs, the sublayer that would run short, and how many it would get."""
        return None

    def _run(self, scope: Scope, x: PyTree) -> PyTree:
        x = self._checked_input(scope, x)
        try:
            if scope._call.shapes_only:
                y = run_for_shapes(self, scope, x)
            elif type(self).backward is Layer.backward:
                y = self.forward(scope, x)
            else:
                y = run_with_backward(self, scope, x)
            if self.n_out == 1:
                return y
            if not isinstance(y, tuple | list) or len(y) != self.n_out:
                raise ValueError(f"n_out is {self.n_out}, but it gave {_count(y)}.")
            return tuple(y)
        except LayerError:
            raise
        except Exception as error:
            raise layer_error(self, scope._path, x, error) from error

    def _checked_input(self, scope: Scope, x: PyTree) -> PyTree:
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
        raise layer_error(layer, scope._paths.get(layer) or scope._path, x, cause)


def _is_numpy(value: Any) -> bool:
    return isinstance(value, np.ndarray) and is_array(value)


def _count(packed: PyTree) -> int:
    return len(packed) if isinstance(packed, tuple | list) else 1


def pack(items: Sequence[Any]) -> PyTree:
    return items[0] if len(items) == 1 else tuple(items)


def unpack(packed: PyTree, count: int) -> tuple[Any, ...]:
    return (packed,) if count == 1 else tuple(packed)


def checked_layer(argument: str, layer: Any) -> Layer:
    if not isinstance(layer, Layer):
        hint = "Call it to make one." if isinstance(layer, type) else "Wrap a function in nn.Fn."
        raise TypeError(f"`{argument}` must be a layer, not {describe(layer)}. {hint}")
    return layer


class Fn(Layer):
    """A layer with no weights that calls `f` on its unpacked inputs. `name` is only a label.

    >>> Fn("SumAndMax", lambda a, b: (a + b, max(a, b)), n_out=2)((1, 2))
    (3, 2)
    """

    _names_its_path = False

    def __init__(self, name: str, f: Callable[..., PyTree], n_out: int = 1) -> None:
        parameters = inspect.signature(f).parameters.values()
        for parameter in parameters:
            is_plain = parameter.kind in (
                parameter.POSITIONAL_ONLY,
                parameter.POSITIONAL_OR_KEYWORD,
            )
            if not is_plain or parameter.default is not parameter.empty:
                raise ValueError(
                    f"Fn {name!r} counts its inputs from `f`, so `f` cannot have the parameter "
                    f"`{parameter}`. Wrap it in a lambda of plain positional arguments."
                )
        self.name, self.f, self.n_in, self.n_out = name, f, len(parameters), n_out

    def forward(self, scope: Scope, x: PyTree) -> PyTree:
        return self.f(*unpack(x, self.n_in))


class Transformed(Layer):
    fn: Callable[[Scope, PyTree], PyTree]
    n_in: int = 1
    n_out: int = 1

    def forward(self, scope: Scope, x: PyTree) -> PyTree:
        return self.fn(scope, x)


def transform(
    fn: Callable[[Scope, PyTree], PyTree], n_in: int = 1, n_out: int = 1, *, name: str | None = None
) -> Layer:
    """A layer whose forward is `fn(scope, x)`, which may build layers inline."""
    return Transformed(fn, n_in, n_out, name=name)


def check_shape_agreement(net: Layer, x: PyTree) -> PyTree:
    """Runs `net` on random inputs like `x`; returns the output's shapes, if they were predicted."""
    structure, types = flatten(x)
    generator = np.random.default_rng(0)
    arrays = [
        jnp.asarray(generator.standard_normal(t.shape), t.dtype)
        if is_inexact(t)
        else jnp.zeros_like(t)
        for t in types
    ]
    found = net.init(x).apply(structure.build(arrays), rng=0)[0]
    real, predicted = (jax.tree.map(describe, y) for y in (found, net.output_signature(x)))
    if real != predicted:
        raise layer_error(net, "", x, f"It predicts {predicted}, but gives {real}.")
    return jax.tree.map(np.shape, found)
