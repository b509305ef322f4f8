"""What the classifier and the regressor have in common."""

import time
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, is_regressor
from sklearn.utils import Tags, check_consistent_length, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from abreast.tabular import _arguments, _file
from abreast.tabular._arguments import Table
from abreast.tabular._encoder import Encoder
from abreast.tabular._folds import GivenCV, folds_for
from abreast.tabular._model import Model
from abreast.tabular._objective import Objective
from abreast.tabular._recipe import Budget, Examples, train

_FITTED = "classes_", "feature_names_in_", "n_features_in_", "leaderboard_", "held_out_error_"


class TabularEstimator(BaseEstimator):  # type: ignore[misc]
    def __init__(
        self,
        *,
        n_configs: int = 8,
        max_steps: int | None = None,
        cv: GivenCV = None,
        time_limit: float | None = None,
        random_state: int | np.random.RandomState | None = None,
        verbose: bool | int = False,
    ) -> None:
        self.n_configs = n_configs
        self.max_steps = max_steps
        self.cv = cv
        self.time_limit = time_limit
        self.random_state = random_state
        self.verbose = verbose

    def fit(
        self,
        X: Table,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Trains the networks, and picks their blend.

        Args:
            X: a DataFrame or a 2-D array, with a row for each example.
            y: the target of each row.
            sample_weight: how much each row counts, in training and in held-out scores.
            groups: a label for each row. Rows with one label are held out together.

        Returns:
            The estimator itself.
        """
        budget, table = self._budget(), _arguments.as_table(X)
        if names := list(table.columns) if _arguments.has_names(X) else None:
            table = _arguments.with_columns(table, names)
        targets = _arguments.checked_target(y, len(table), is_regressor(self))
        weights = _arguments.checked_weights(sample_weight, len(table))
        check_consistent_length(targets, groups)
        if is_regressor(self):
            classes, objective = None, Objective.for_numbers(targets, weights)
        else:
            classes, targets = _classes_and_labels(targets)
            objective = Objective.for_classes(targets, weights, len(classes))
        generator = np.random.default_rng(check_random_state(self.random_state).randint(2**31 - 1))
        folds = folds_for(self.cv, table, targets, groups, weights > 0, generator)
        encoder = Encoder.fit(table if weights.all() else table[weights > 0])
        inputs = encoder.transform(table)
        examples = Examples(inputs, objective.targets(targets), weights.astype(np.float32))
        trained = train(examples, encoder, objective, folds, budget, generator, bool(self.verbose))
        return self._with_model(Model(names, classes, encoder, objective, trained))

    def save(self, path: _file.FilePath) -> None:
        """Writes the fitted estimator to one file, which holds no code and no pickle.

        Args:
            path: a local file, which is replaced if it exists. Missing folders are created.
        """
        check_is_fitted(self)
        given = {name: getattr(self, name) for name in TabularEstimator().get_params()}
        plain = {name: x.item() if isinstance(x, np.generic) else x for name, x in given.items()}
        params = {name: x for name, x in plain.items() if isinstance(x, int | float)}
        _file.write(path, _file.Saved(self._kind(), params, self._model))

    @classmethod
    def load(cls, path: _file.FilePath) -> Self:
        """Reads a fitted estimator from a file that its `save` wrote. A damaged file is refused.

        Args:
            path: the file.

        Returns:
            A fitted estimator with the same predictions. A `cv` or a `random_state` that was not
            a number is None.
        """
        saved, estimator = _file.read(path), cls()
        if saved.estimator != estimator._kind():
            raise ValueError(f"{path} holds a {saved.estimator}. Use {saved.estimator}.load.")
        estimator.set_params(**saved.params)
        return estimator._with_model(saved.model)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        tags.non_deterministic = self.time_limit is not None
        return tags

    def __getstate__(self) -> dict[str, object]:
        """With the model as plain values, which later versions of every library can read."""
        state = {name: value for name, value in vars(self).items() if name not in _FITTED}
        return state | ({"_model": self._model.stored()} if "_model" in state else {})

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__dict__.update(state)
        if "_model" in state:
            text, arrays = vars(self)["_model"]
            self._with_model(Model.restored(text, arrays, "This pickle"))

    def _kind(self) -> str:
        return "TabularRegressor" if is_regressor(self) else "TabularClassifier"

    def _budget(self) -> Budget:
        _arguments.check_positive("n_configs", self.n_configs, is_whole=True)
        if self.max_steps is not None:
            _arguments.check_positive("max_steps", self.max_steps, is_whole=True)
        if self.time_limit is not None:
            _arguments.check_positive("time_limit", self.time_limit, is_whole=False)
        steps = self.max_steps and int(self.max_steps)
        return Budget(int(self.n_configs), steps, self.time_limit, time.monotonic())

    def _with_model(self, model: Model) -> Self:
        self._model = model
        self.n_features_in_ = len(model.encoder.types)
        self.__dict__.pop("feature_names_in_", None)
        if model.columns is not None:
            self.feature_names_in_ = np.array(model.columns, object)
        if model.classes is not None:
            self.classes_ = model.classes
        self.leaderboard_ = pd.DataFrame(model.trained.leaderboard).set_index("config")
        self.held_out_error_ = float(model.objective.reported(np.array(model.trained.error)))
        return self

    def _table(self, X: Table) -> pd.DataFrame:
        """The columns of `fit`: by name if both tables have names, and otherwise by position."""
        check_is_fitted(self)
        table = _arguments.as_table(X)
        if self._model.columns is not None and _arguments.has_names(X):
            return _arguments.with_columns(table, self._model.columns)
        validate_data(self, table, reset=False, skip_check_array=True)
        return table


def _classes_and_labels(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if y.dtype.kind not in "biuf" and pd.api.types.infer_dtype(y) != "string":
        kinds = sorted({type(label).__name__ for label in y})
        raise ValueError(
            f"Unknown label type: `y` holds {' and '.join(kinds)}. Give all labels as text, as "
            "`y.astype(str)` does, or all as whole numbers."
        )
    labels, classes = pd.factorize(y, sort=True)
    if y.dtype.kind == "f" and (classes % 1).any():
        raise ValueError(
            "Unknown label type: `y` is continuous. Use TabularRegressor, or give labels as text."
        )
    if len(classes) < 2:
        raise ValueError(f"`y` has only one class, {classes[0]!r}, but a classifier needs two.")
    return np.asarray(classes, y.dtype), labels
