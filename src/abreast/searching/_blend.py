"""`Blend`: a weighted mean of members."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from abreast.mapping import map as map_members
from abreast.searching._blend_file import Contents, read_blend, write_blend
from abreast.storage import FilePath
from abreast.support import wide_dtype
from abreast.training.data import as_numeric
from abreast.training.learning import Predict
from abreast.trees import PyTree, describe

_FORM = "Give `batch` in the form of the search's data, such as (x, None)."


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Blend(Contents):
    """An ensemble that `Search.ensemble` picked, or that `Blend.load` read.

    Attributes:
        members: those of each config that was picked, with all its folds and seeds.
        weights: one for each member. They add up to 1.
        configs: each member's config.
        score: the metric that it was picked by, on the held-out examples that it was picked on. So
            it is optimistic: judge a blend on examples that the search never saw.
    """

    _predict: Predict

    def predict(self, batch: PyTree) -> PyTree:
        """The weighted mean of the members' outputs. It can be jitted and exported.

        Args:
            batch: as the `predict` of the search takes it. Targets that it ignores may be None.

        Returns:
            What that function gives for one member.
        """
        return jax.tree.map(self._mean, self._outputs(batch))

    def spread(self, batch: PyTree) -> PyTree:
        """The weighted standard deviation of the members' outputs.

        Args:
            batch: as for `predict`.

        Returns:
            Arrays with the shapes of those from `predict`.
        """

        def deviation(outputs: jax.Array) -> jax.Array:
            return jnp.sqrt(self._mean(jnp.abs(outputs - self._mean(outputs)[None]) ** 2))

        return jax.tree.map(deviation, self._outputs(batch))

    def save(self, path: FilePath) -> None:
        """Writes the members, with their weights and configs, to one file, as `ab.save` does.

        Args:
            path: a local file, which is replaced if it exists. Missing folders are created.
        """
        write_blend(path, self)

    @classmethod
    def load(cls, path: FilePath, make: Callable[..., PyTree], predict: Predict) -> "Blend":
        """Reads what `save` wrote. Nothing is unpickled.

        Args:
            path: the file.
            make: as given to `search`. It builds each member from its config.
            predict: as given to `search`.

        Returns:
            A `Blend` with the same predictions.
        """
        for argument, fn in ("make", make), ("predict", predict):
            if not callable(fn):
                raise TypeError(f"`{argument}` must be the search's function, not {describe(fn)}.")
        return cls(**vars(read_blend(path, make)), _predict=predict)

    def __repr__(self) -> str:
        return f"Blend({len(self.members)} members, score {self.score:.4g})"

    def _outputs(self, batch: PyTree) -> PyTree:
        arrays = jax.device_put(as_numeric("batch", batch))  # as `predict` had them in the search
        try:
            outputs = map_members(lambda member: self._predict(member, arrays), self.members)
        except Exception as error:
            error.add_note(_FORM)
            raise
        lengths = [array.shape[:1] for array in jax.tree.leaves(arrays)]
        for output in jax.tree.leaves(outputs):
            if output.shape[1:2] not in lengths:
                raise ValueError(
                    f"`predict` gives shape {output.shape[1:]}, not one output for each example "
                    f"of `batch`. {_FORM}"
                )
        return outputs

    def _mean(self, outputs: jax.Array) -> jax.Array:
        dtype = wide_dtype(outputs.dtype)
        weights = np.asarray(self.weights, dtype).reshape(-1, *[1] * (outputs.ndim - 1))
        return jnp.sum(weights * outputs.astype(dtype), axis=0)
