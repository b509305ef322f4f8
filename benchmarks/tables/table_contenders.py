"""One fit on four fifths of a table. Its arguments are `WHO PATH SEED`."""

import json
import sys
import time
import timeit
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.model_selection import KFold, train_test_split

# For each file, its target and whether that is a class.
TARGETS = {
    "adult": ("income", True),
    "credit": ("risk", True),
    "phoneme": ("sound", True),
    "abalone": ("rings", False),
    "wine": ("quality", False),
    "housing": ("median_house_value", False),
}


def outputs_of(model, is_class):
    return model.predict_proba if is_class else model.predict


def texts_of(x):
    return list(x.select_dtypes(exclude="number"))


# Each contender imports its library, and gives a function that fits and returns a predictor.
def abreast(is_class):
    from abreast.tabular import TabularClassifier, TabularRegressor

    model = (TabularClassifier if is_class else TabularRegressor)(random_state=0)
    return lambda x, y: outputs_of(model.fit(x, y), is_class)


def boosting(is_class):
    """Early-stopped at a low rate, which is stronger than its defaults."""
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    kind = HistGradientBoostingClassifier if is_class else HistGradientBoostingRegressor
    stopping = {"max_iter": 2000, "early_stopping": True, "n_iter_no_change": 30}
    model = kind(learning_rate=0.05, random_state=0, **stopping)
    return lambda x, y: outputs_of(model.fit(x, y), is_class)


def catboost(is_class):
    from catboost import CatBoostClassifier, CatBoostRegressor

    def fit(x, y, held_out=None):
        kind = CatBoostClassifier if is_class else CatBoostRegressor
        model = kind(verbose=False, allow_writing_files=False, cat_features=texts_of(x))
        return outputs_of(model.fit(x, y, eval_set=held_out), is_class)

    return fit


def catboost_bag(is_class):
    """Each of five keeps its best number of trees on its own fold."""
    fit_one = catboost(is_class)

    def fit(x, y):
        splits = KFold(5, shuffle=True, random_state=0).split(x)
        each = [fit_one(x.iloc[a], y.iloc[a], (x.iloc[b], y.iloc[b])) for a, b in splits]
        return lambda x: np.mean([predict(x) for predict in each], axis=0)

    return fit


def realmlp(is_class, folds=1):
    """As its manual advises for log loss: chosen by cross-entropy, with no label smoothing."""
    from pytabkit import RealMLP_TD_Classifier, RealMLP_TD_Regressor

    settings = {"device": "cpu", "n_threads": 2, "random_state": 0, "n_cv": folds}
    if is_class:
        model = RealMLP_TD_Classifier(val_metric_name="cross_entropy", use_ls=False, **settings)
    else:
        model = RealMLP_TD_Regressor(**settings)

    def fit(x, y):
        medians = x.median(numeric_only=True)  # it takes no gaps among numbers
        predict = outputs_of(model.fit(x.fillna(medians), y), is_class)
        return lambda x: predict(x.fillna(medians))

    return fit


def realmlp_bag(is_class):
    return realmlp(is_class, folds=5)


def main(who, path, seed):
    (target, is_class), table = TARGETS[Path(path).stem], pd.read_csv(path)
    x, y = table.drop(columns=target), table[target]
    if who != "abreast":  # which takes the table as it is read
        x = x.astype(dict.fromkeys(texts_of(x), "category"))
    split = {"test_size": 0.2, "random_state": int(seed), "stratify": y if is_class else None}
    x, x_test, y, y_test = train_test_split(x, y, **split)
    fit, started = globals()[who](is_class), time.perf_counter()
    predict = fit(x, y)
    seconds = time.perf_counter() - started
    error = (log_loss if is_class else root_mean_squared_error)(y_test, predict(x_test))
    one_row = np.median(timeit.repeat(lambda: predict(x_test[:1]), number=1, repeat=9))
    print(json.dumps([error, seconds, one_row]))


if __name__ == "__main__":
    main(*sys.argv[1:])
