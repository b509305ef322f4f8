"""`Layer`, and the two ways to make one from a function."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from abreast.nn.core._declaring import declare_for_creation
from abreast.nn.core._errors import layer_error
from abreast.nn.core._frames import Arrays
from abreast.nn.core._initializing import create
from abreast.nn.core._model import Model, signature_from_json
from abreast.nn.core._runnable import Runnable
from abreast.nn.core._scope import Scope
from abreast.storage import FilePath, read_tree, reading
from abreast.trees import PyTree, describe, flatten, is_inexact


class Layer(Runnable):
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
