"""`Blend`: a weighted mean of members."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from abreast.searching._blend_file import Contents, read_blend, write_blend
from abreast.searching._blend_probe import check_probe, probe_of
from abreast.searching._predictor import Predictor
from abreast.storage import FilePath
from abreast.support import wide_dtype
from abreast.training.trace import Predict
from abreast.trees import PyTree, describe


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Blend(Contents):
    """A weighted ensemble of trained members, from `Search.ensemble` or `Blend.load`.

    Attributes:
        members: those of each config that was picked, with all its folds and seeds.
        weights: one for each member. They add up to 1.
        configs: each member's config.
        score: an estimate of the metric that it was picked by, for new examples. Each half of the
            held-out examples is scored by the blend that the other half picks.
        snapshots: for each member, the epoch of its snapshot, or None if it is as the search left
            it. It is empty if the search kept none.
    """

    _predict: Predict

    def predict(self, batch: PyTree) -> PyTree:
        """The weighted mean of the members' outputs. It can be jitted and exported.

        Args:
            batch: any number of examples in the form of the search's data, or a stream of such
                batches. Targets may be None. If the search's `predict` reads only one array, that
                array will do. The columns of a DataFrame are matched by name.

        Returns:
            What the search's `predict` gives for one member, with a row for each example.
        """
        return self._predictor(batch, self._mean)

    def spread(self, batch: PyTree) -> PyTree:
        """The weighted standard deviation of the members' outputs.

        Args:
            batch: as for `predict`.

        Returns:
            Arrays with the shapes of those from `predict`.
        """

        def deviation(outputs: jax.Array) -> jax.Array:
            return jnp.sqrt(self._mean(jnp.abs(outputs - self._mean(outputs)[None]) ** 2))

        return self._predictor(batch, deviation)

    def save(self, path: FilePath) -> None:
        """Writes the members, with their weights and configs, to one file, as `ab.save` does.

        Args:
            path: a local file, which is replaced if it exists. Missing folders are created.
        """
        write_blend(path, self, probe_of(self._predictor))

    @classmethod
    def load(cls, path: FilePath, make: Callable[..., PyTree], predict: Predict) -> "Blend":
        """Reads a blend from a file that `Blend.save` wrote. Nothing is unpickled.

        Args:
            path: the file.
            make: as given to `search`. It builds each member from its config.
            predict: as given to `search`.

        Returns:
            A `Blend` with the same predictions. Functions that would give others are refused.
        """
        for argument, fn in ("make", make), ("predict", predict):
            if not callable(fn):
                raise TypeError(f"`{argument}` must be the search's function, not {describe(fn)}.")
        contents, probe = read_blend(path, make)
        blend = cls(**vars(contents), _predict=predict)
        if probe is not None:
            check_probe(path, blend._predictor, probe)
        return blend

    def __repr__(self) -> str:
        return f"Blend({len(self.members)} members, score {self.score:.4g})"

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_predictor"}

    @functools.cached_property
    def _predictor(self) -> Predictor:
        return Predictor(self.members, self._predict, self._form)

    def _mean(self, outputs: jax.Array) -> jax.Array:
        dtype = wide_dtype(outputs.dtype)
        weights = np.asarray(self.weights, dtype).reshape(-1, *[1] * (outputs.ndim - 1))
        return jnp.sum(weights * outputs.astype(dtype), axis=0)
