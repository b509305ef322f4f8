"""scikit-learn estimators that train many small networks on a table, and blend them.

The two classes are defined here so that pickles name them as users do.
"""

import numpy as np

from abreast.support import needs_extra

with needs_extra("tabular", "abreast.tabular"):
    from sklearn.base import ClassifierMixin, RegressorMixin

    from abreast.tabular._arguments import Table
    from abreast.tabular._estimator import TabularEstimator

__all__ = ["TabularClassifier", "TabularRegressor"]


class TabularClassifier(ClassifierMixin, TabularEstimator):  # type: ignore[misc]
    """A scikit-learn classifier that trains many small networks on a table, and blends the best.

    It takes numbers, text, booleans, dates and missing cells as they are, and needs no tuning.

    Args:
        n_configs: how many settings to try. Each trains a network on each fold.
        max_steps: the most batches that a network trains on. By default it follows the number of
            rows. A config that overfits stops sooner.
        cv: a number of folds, a scikit-learn splitter, or pairs of training and held-out
            positions. By default there are 5 folds, or from 100,000 rows one held-out set.
        time_limit: the seconds after which `fit` returns the best blend so far.
        random_state: a seed, which makes a fit repeat itself unless `time_limit` cuts it short.
        verbose: whether to show a progress bar.

    Attributes:
        classes_: the labels, in order.
        leaderboard_: a DataFrame with a row for each config, best first.
        held_out_error_: an estimate of the blend's log loss on new rows.
        n_features_in_: the number of columns.
        feature_names_in_: their names, if `X` had any.
    """

    def predict(self, X: Table) -> np.ndarray:
        """The likeliest label for each row.

        Args:
            X: a table with the columns that `fit` had. Other columns are ignored.

        Returns:
            An array of entries of `classes_`.
        """
        table = self._table(X)
        likeliest = [chances.argmax(1) for _, chances, _ in self._model.outputs(table)]
        return np.asarray(self.classes_[np.concatenate(likeliest)])

    def predict_proba(self, X: Table) -> np.ndarray:
        """The probability of each class for each row.

        Args:
            X: as for `predict`.

        Returns:
            An array of shape `(rows, classes)`, in the order of `classes_`.
        """
        table = self._table(X)
        result = np.empty((len(table), len(self.classes_)))
        for rows, chances, _ in self._model.outputs(table):
            result[rows] = chances / chances.sum(1, keepdims=True)
        return result


class TabularRegressor(RegressorMixin, TabularEstimator):  # type: ignore[misc]
    """A scikit-learn regressor that trains many small networks on a table, and blends the best.

    It takes the same tables and arguments as `TabularClassifier`, and predicts the target's mean.

    Args:
        n_configs: as for `TabularClassifier`.
        max_steps: as for `TabularClassifier`.
        cv: as for `TabularClassifier`.
        time_limit: as for `TabularClassifier`.
        random_state: as for `TabularClassifier`.
        verbose: as for `TabularClassifier`.

    Attributes:
        leaderboard_: a DataFrame with a row for each config, best first.
        held_out_error_: an estimate of the blend's error on new rows, in the measure that the
            leaderboard's first column names: the RMSE, or for a skewed target the Poisson deviance.
        n_features_in_: the number of columns.
        feature_names_in_: their names, if `X` had any.
    """

    def predict(
        self, X: Table, return_std: bool = False
    ) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """The predicted target of each row, within the range of those in `fit`.

        Args:
            X: a table with the columns that `fit` had. Other columns are ignored.
            return_std: whether to give the expected size of each error too. It joins the blend's
                error on held-out rows with how much its networks disagree on this row.

        Returns:
            An array of shape `(rows,)`; with `return_std`, that and the standard deviations.
        """
        table = self._table(X)
        objective, error = self._model.objective, self._model.trained.squared_error
        means, deviations = np.empty((2, len(table)))
        for rows, mean, variance in self._model.outputs(table):
            # A skewed target has a mean of 1 here, and its noise grows with it.
            noise = error * mean if objective.name == "poisson_deviance" else error
            means[rows] = objective.center + objective.scale * mean[:, 0]
            deviations[rows] = objective.scale * np.sqrt(variance + noise)[:, 0]
        means = means.clip(objective.bounds[0], objective.bounds[1])
        return (means, deviations) if return_std else means
