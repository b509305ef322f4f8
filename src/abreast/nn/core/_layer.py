"""`Layer`, and the two ways to make one from a function."""

import inspect
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from abreast.nn.core._declaring import declare_for_creation
from abreast.nn.core._errors import LayerError, layer_error
from abreast.nn.core._initializing import create
from abreast.nn.core._model import Model, signature_from_json
from abreast.nn.core._runnable import Runnable
from abreast.nn.core._scope import Scope
from abreast.nn.core._shapes import fast_eval_shape
from abreast.storage import FilePath, Reader, read_tree, reading
from abreast.support import format_bytes
from abreast.trees import PyTree, describe, flatten, is_inexact

_MOST_UNSEEN_STATE = 256 << 20


class Layer(Runnable):
    """An immutable description of a computation. It holds no arrays.

    A subclass lists its settings as annotated fields, which become the constructor along with a
    keyword `name`, and defines `forward`. Inputs and outputs are packed: `()` for none, the bare
    value for one, a tuple for more; `n_in` and `n_out` count them. Using one layer object twice
    shares its weights.

    Args:
        name: the last part of the layer's path, in place of its field or position.

    Attributes:
        n_in: how many inputs it takes.
        n_out: how many outputs it gives.
        has_members: whether it runs its sublayers by `Scope.run_member` or `Scope.run_shared`.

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
        """The layers that this layer holds in its fields."""
        return tuple(child for _, child in self._children if isinstance(child, Layer))

    def init(self, x: PyTree = (), rng: ArrayLike = 0) -> Model:
        """Creates a `Model` with fresh weights, for inputs with the shapes and dtypes of `x`.

        Args:
            x: the packed input.
            rng: a seed or a key. Each array depends only on it, on its path and on its initializer.

        Returns:
            A `Model` with every weight and state that a call in training mode asks for.
        """
        if is_inexact(rng):
            raise ValueError(f"`rng` must be a seed or a key, not {describe(rng)}: init(x, rng).")
        declared = declare_for_creation(self, x)
        return Model(self, *create(declared.requests, rng), declared.input_signature)

    def init_from_file(self, path: FilePath, x: PyTree = None, weights_only: bool = False) -> Model:
        """Creates a `Model` with the arrays in a file that `Model.save` wrote.

        Args:
            path: the file.
            x: an example input; by default, the signature in the file.
            weights_only: whether to start with fresh state, whatever the file has.

        Returns:
            A `Model` of this layer. Every path, shape and dtype must match the file's.
        """
        with reading(path) as file:
            example = _saved_signature(file) if x is None else x
            try:
                requests, signature, *_ = declare_for_creation(self, example)
            except LayerError as error:
                if x is not None:
                    raise
                message = f"{error}\nThat follows from the input signature in {file.path}."
                raise LayerError(message) from error
            weights, state = fast_eval_shape(lambda: create(requests, 0))
            like = Model(self, weights, state, signature)
            only = (lambda path: path.startswith(".weights")) if weights_only else None
            model: Model = read_tree(file, like, only)
        if weights_only:
            size = sum(array.size * array.dtype.itemsize for array in like.state.values())
            if x is None and size > max(file.path.stat().st_size, _MOST_UNSEEN_STATE):
                raise ValueError(
                    f"The input signature in {file.path} asks for {format_bytes(size)} of state, "
                    "more than the file holds. Give an example `x`."
                )
            state = create([r for r in requests if r.collection == "state"], 0)[1]
            model = model.replace(state=state)
        return model


def _saved_signature(file: Reader) -> PyTree:
    try:
        saved = (file.index["notes"] or {}).get("input_signature")
        signature = signature_from_json(saved) if saved else None
    except (AttributeError, LookupError, TypeError, ValueError, SyntaxError) as error:
        message = f"{file.path} has a damaged input signature ({error}), so give an example `x`."
        raise ValueError(message) from error
    if not saved:
        raise ValueError(f"{file.path} has no input signature, so give an example `x`.")
    return signature


def pack(items: Sequence[PyTree]) -> PyTree:
    return items[0] if len(items) == 1 else tuple(items)


def unpack(packed: PyTree, count: int) -> tuple[PyTree, ...]:
    return (packed,) if count == 1 else tuple(packed)


def checked_layer(argument: str, layer: object) -> Layer:
    if not isinstance(layer, Layer):
        hint = "Call it to make one." if isinstance(layer, type) else "Wrap a function in nn.Fn."
        raise TypeError(f"`{argument}` must be a layer, not {describe(layer)}. {hint}")
    return layer


class Fn(Layer):
    """A layer with no weights that calls `f` on its unpacked inputs. `name` is only a label.

    Args:
        name: shown in errors; unlike other layers' names, it is no part of a path.
        f: a function of plain positional parameters, one for each input.
        n_out: how many outputs `f` gives; as a tuple, if more than one.

    Input:
        One item for each parameter of `f`.

    Output:
        What `f` returns.

    >>> Fn("SumAndMax", lambda a, b: (a + b, max(a, b)), n_out=2)((1, 2))
    (3, 2)
    """

    _names_its_path = False

    def __init__(self, name: str, f: Callable[..., PyTree], n_out: int = 1) -> None:
        parameters = inspect.signature(f).parameters.values()
        positional = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
        for parameter in parameters:
            if parameter.kind not in positional or parameter.default is not parameter.empty:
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
    """Makes a layer from a function `fn(scope, x)`, which may build other layers inline.

    Args:
        fn: takes a `Scope` and the packed input. Inline layers are named `Dense_0`, `Dense_1` and
            so on, in the order in which they first run.
        n_in: how many inputs it takes.
        n_out: how many outputs it gives.
        name: as for `Layer`.

    Returns:
        The layer.

    >>> from abreast import nn
    >>> net = transform(lambda scope, x: x + scope.run(nn.Dense(x.shape[-1]), x))
    >>> net.init(jnp.ones(3)).weights["Dense_0/w"].shape
    (3, 3)
    """
    return Transformed(fn, n_in, n_out, name=name)


def check_shape_agreement(net: Layer, x: PyTree) -> PyTree:
    """Checks that `net` gives the shapes that it predicts, on random inputs, and returns them.

    Args:
        net: the layer to check. It raises `LayerError` if `output_signature` is wrong about it.
        x: the packed input, as arrays or `jax.ShapeDtypeStruct`s.

    Returns:
        The output, with a shape in place of each array.
    """
    structure, types = flatten(x)
    normal = np.random.default_rng(0).standard_normal
    arrays = [
        jnp.asarray(normal(t.shape), t.dtype) if is_inexact(t) else jnp.zeros_like(t) for t in types
    ]
    found = net.init(x).apply(structure.build(arrays), rng=0)[0]
    real, predicted = (jax.tree.map(describe, y) for y in (found, net.output_signature(x)))
    if real != predicted:
        raise layer_error(net, "", x, f"It predicts {predicted}, but gives {real}.")
    return jax.tree.map(np.shape, found)
