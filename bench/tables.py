"""Test loss and training time on tabular data. Every library uses its default settings.

Each `fit_*` function returns the model, and a function that preprocesses a data frame for it.
"""

import statistics
import time
import tracemalloc
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd

import bpfast
from bench.cases import SHARED_DIRECTORY

TABLE_DIRECTORY = SHARED_DIRECTORY / "tables"
TABLE_NAMES = sorted(path.name.split(".")[0] for path in TABLE_DIRECTORY.glob("*.csv.gz"))
HELD_OUT_TABLE_NAMES = TABLE_NAMES[2::3]  # Not used to design bpfast's candidate configurations.
OUTLIER_TABLE_NAME = "meats"  # Excluded from the means: any network far outperforms trees on it.
TRAIN_FRACTION = 0.7


class Split(NamedTuple):
    X_train: pd.DataFrame
    y_train: np.ndarray
    X_test: pd.DataFrame
    y_test: np.ndarray


class FitResult(NamedTuple):
    loss: float  # On the test rows: the RMSE, or the square root of the Brier score.
    seconds: float
    model: object


def load_split(name, seed=0):
    frame = pd.read_csv(TABLE_DIRECTORY / f"{name}.csv.gz").sample(frac=1, random_state=seed)
    X, y = frame.iloc[:, :-1], frame.iloc[:, -1]
    y = y.to_numpy(float if y.dtype.kind in "if" else str)
    train_count = int(TRAIN_FRACTION * len(frame))
    return Split(X[:train_count], y[:train_count], X[train_count:], y[train_count:])


def _find_categorical_columns(X):
    return [name for name in X if X[name].dtype.kind not in "ifb"]


def fit_bpfast(X, y, is_regression):
    model = bpfast.train(X, y, task="regress" if is_regression else "classify")
    return model, lambda X: X


def fit_catboost(X, y, is_regression):
    from catboost import CatBoostClassifier, CatBoostRegressor

    categorical_columns = _find_categorical_columns(X)
    fill_values = dict.fromkeys(categorical_columns, "")  # CatBoost rejects NaN categories.
    model_class = CatBoostRegressor if is_regression else CatBoostClassifier
    model = model_class(verbose=0, cat_features=categorical_columns, allow_writing_files=False)
    return model.fit(X.fillna(fill_values), y), lambda X: X.fillna(fill_values)


def _fit_with_categorical_dtypes(model, X, y):
    dtypes = {
        name: pd.CategoricalDtype(X[name].dropna().unique())
        for name in _find_categorical_columns(X)
    }
    # LightGBM rejects special characters in column names.
    column_names = [f"x{index}" for index in range(X.shape[1])]

    def preprocess_frame(X):
        return X.astype(dtypes).set_axis(column_names, axis=1)

    return model.fit(preprocess_frame(X), y), preprocess_frame


def fit_lightgbm(X, y, is_regression):
    from lightgbm import LGBMClassifier, LGBMRegressor

    model_class = LGBMRegressor if is_regression else LGBMClassifier
    return _fit_with_categorical_dtypes(model_class(verbose=-1), X, y)


def fit_sklearn_boosting(X, y, is_regression):
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    model_class = HistGradientBoostingRegressor if is_regression else HistGradientBoostingClassifier
    return _fit_with_categorical_dtypes(model_class(), X, y)


FIT_FUNCTIONS = {
    "bpfast": fit_bpfast,
    "CatBoost": fit_catboost,
    "LightGBM": fit_lightgbm,
    "scikit-learn": fit_sklearn_boosting,
}


def measure_fit(fit_model, split):
    is_regression = split.y_train.dtype.kind == "f"
    with warnings.catch_warnings(action="ignore"):
        start_time = time.perf_counter()
        model, preprocess_frame = fit_model(split.X_train, split.y_train, is_regression)
        seconds = time.perf_counter() - start_time
        X_test = preprocess_frame(split.X_test)
        if is_regression:
            errors = model.predict(X_test) - split.y_test
        else:
            one_hot = split.y_test[:, None] == np.unique(split.y_train)
            errors = np.linalg.norm(model.predict_proba(X_test) - one_hot, axis=1)
    return FitResult(float(np.sqrt(np.mean(errors**2))), seconds, model)


def benchmark_tables():
    """Test loss and training time on public tables, relative to CatBoost."""
    for name in "concrete", "sonar":  # Compile and import before timing.
        for fit_model in FIT_FUNCTIONS.values():
            measure_fit(fit_model, load_split(name))
    loss_ratios, time_ratios = {}, {}  # Keyed by (table name, library).
    score_differences, coverages = [], []
    for name in TABLE_NAMES:
        split = load_split(name)
        results = {library: measure_fit(fit, split) for library, fit in FIT_FUNCTIONS.items()}
        columns = []
        for library, result in results.items():
            key = name, library
            loss_ratios[key] = result.loss / results["CatBoost"].loss
            time_ratios[key] = result.seconds / results["CatBoost"].seconds
            columns.append(f"{library} {loss_ratios[key]:.3f} {time_ratios[key]:.2f}")
        model = results["bpfast"].model
        with warnings.catch_warnings(action="ignore"):
            test_score = model.evaluate(split.X_test, split.y_test).score
            score_differences.append(model.held_out.score - test_score)
            if model.classes is None:
                low, high = model.predict_interval(split.X_test)
                coverages.append(np.mean((low <= split.y_test) & (split.y_test <= high)))
        columns.append(f"held-out minus test score {score_differences[-1]:+.3f}")
        print(f"{name:<14}", *columns, model.run.recipe, sep="  ", flush=True)
    _print_mean_ratios("all tables", TABLE_NAMES, loss_ratios, time_ratios)
    _print_mean_ratios("held-out tables", HELD_OUT_TABLE_NAMES, loss_ratios, time_ratios)
    print(
        f"held-out minus test score: mean {np.mean(score_differences):+.4f}; "
        f"coverage of 90% intervals {np.round(coverages, 3)}"
    )


def _print_mean_ratios(title, table_names, loss_ratios, time_ratios):
    names = [name for name in table_names if name != OUTLIER_TABLE_NAME]
    for library in FIT_FUNCTIONS:
        losses = [loss_ratios[name, library] for name in names]
        times = [time_ratios[name, library] for name in names]
        print(
            f"{title:<16} {library:<13} loss {statistics.geometric_mean(losses):.3f}, "
            f"maximum {max(losses):.3f}; time {statistics.geometric_mean(times):.3f}"
        )


def benchmark_million_rows():
    """Loss, time and memory on up to a million synthetic rows of 30 columns, against LightGBM."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((1_050_000, 30))
    z = (
        np.sin(2 * X[:, 0])
        + X[:, 1] * X[:, 2]
        + (X[:, 3] > 0.5)
        + abs(X[:, 4]) * (X[:, 5] > 0)
        + X[:, 6:12].sum(1) / 3
    )
    y = (z + rng.logistic(size=len(z)) > 1).astype(int)
    for row_count in 20_000, 100_000, 1_000_000:
        X_train = pd.DataFrame(X[:row_count], copy=False)
        split = Split(X_train, y[:row_count], pd.DataFrame(X[-50_000:]), y[-50_000:])
        result = measure_fit(fit_bpfast, split)
        peer_result = measure_fit(fit_lightgbm, split)
        print(
            f"{row_count:>9,} rows: loss {result.loss:.4f} in {result.seconds:.1f} s; "
            f"LightGBM {peer_result.loss:.4f} in {peer_result.seconds:.1f} s"
        )
    tracemalloc.start()
    measure_fit(fit_bpfast, split)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    memory_ratio = 1 + peak_bytes / X[:row_count].nbytes
    print(f"peak memory, including the data: {memory_ratio:.2f} times the size of the data")
