"""The estimators inside scikit-learn's own checks and tools."""

import re

import joblib
import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.base import clone
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from abreast.tabular import TabularClassifier, TabularRegressor

QUICK = {"n_configs": 1, "cv": 2, "max_steps": 24, "random_state": 0}
EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": (
        "A weight of 2 is not a repeated row: two copies fall into other batches and folds."
    ),
}
# These reach only code that both estimators share, and each of them compiles a fit.
FOR_ONE_ESTIMATOR = re.compile(
    "overwrite_par|n_features_in|positive_only|estimators_dtypes|check_sample_weights|is_fitted|"
    "1feature|idempotent|f_contiguous|pipeline|takes_y|readonly_memmap"
)


@pytest.mark.extended
@parametrize_with_checks([TabularClassifier(**QUICK), TabularRegressor(**QUICK)])
def test_it_passes_the_checks_of_scikit_learn(estimator, check):
    name = getattr(check, "func", check).__name__
    if reason := EXPECTED_FAILURES.get(name):
        pytest.xfail(reason)
    if isinstance(estimator, TabularClassifier) and FOR_ONE_ESTIMATOR.search(name):
        pytest.skip("It runs on the regressor.")
    check(estimator)


@pytest.mark.slow
def test_it_works_in_a_pipeline_under_cross_validation_and_in_joblib(tmp_path):
    x = pd.DataFrame(np.random.default_rng(0).normal(size=(120, 2)), columns=["a", "b"])
    y = 3 * x.a - x.b
    pipeline = make_pipeline(StandardScaler(), TabularRegressor(**QUICK))
    with sklearn.config_context(transform_output="pandas"):
        assert cross_val_score(pipeline, x, y, cv=2).min() > 0.7
        fitted = clone(pipeline).fit(x[:60], y[:60])
        joblib.dump(fitted, tmp_path / "pipeline.joblib")
        loaded = joblib.load(tmp_path / "pipeline.joblib")
        np.testing.assert_array_equal(loaded.predict(x), fitted.predict(x))
    assert list(loaded[-1].feature_names_in_) == ["a", "b"]
