"""Standard test functions: `train` with default options, against a Gaussian process.

Each `evaluate_*` function takes points `U` in the unit cube, and ignores any surplus columns.
Its variables have the symbols that are customary for that function.
"""

import statistics
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy import cos, exp, log, pi, sin, sqrt

import bpfast

TEST_ROW_COUNT = 4000


def _scale_columns(U, *ranges):
    """Map each leading column of `U` from [0, 1] to its `(low, high)` range."""
    return [low + (high - low) * u for u, (low, high) in zip(U.T, ranges, strict=False)]


def evaluate_branin(U):
    x1, x2 = _scale_columns(U, (-5, 10), (0, 15))
    quadratic = x2 - 5.1 / (4 * pi**2) * x1**2 + 5 / pi * x1 - 6
    return quadratic**2 + 10 * (1 - 1 / (8 * pi)) * cos(x1) + 10


def evaluate_borehole(U):
    rw, r, Tu, Hu = _scale_columns(U, (0.05, 0.15), (100, 5e4), (63070, 115600), (990, 1110))
    Tl, Hl, L, Kw = _scale_columns(U[:, 4:], (63.1, 116), (700, 820), (1120, 1680), (9855, 12045))
    log_ratio = log(r / rw)
    denominator = log_ratio * (1 + 2 * L * Tu / (log_ratio * rw**2 * Kw) + Tu / Tl)
    return 2 * pi * Tu * (Hu - Hl) / denominator


def evaluate_ishigami(U):
    x1, x2, x3 = _scale_columns(U, (-pi, pi), (-pi, pi), (-pi, pi))
    return sin(x1) + 7 * sin(x2) ** 2 + 0.1 * x3**4 * sin(x1)


def evaluate_piston(U):
    M, S, V0, k = _scale_columns(U, (30, 60), (0.005, 0.02), (0.002, 0.01), (1000, 5000))
    P0, Ta, T0 = _scale_columns(U[:, 4:], (9e4, 11e4), (290, 296), (340, 360))
    A = P0 * S + 19.62 * M - k * V0 / S
    V = S / (2 * k) * (sqrt(A**2 + 4 * k * P0 * V0 / T0 * Ta) - A)
    return 2 * pi * sqrt(M / (k + S**2 * P0 * V0 / T0 * Ta / V**2))


def evaluate_friedman(U):
    return 10 * sin(pi * U[:, 0] * U[:, 1]) + 20 * (U[:, 2] - 0.5) ** 2 + 10 * U[:, 3] + 5 * U[:, 4]


def evaluate_sine(U):
    return sin(20 * pi * U[:, 0])  # Ten periods.


def evaluate_franke(U):
    x1, x2 = 9 * U[:, 0], 9 * U[:, 1]
    exponents = [
        (x1 - 2) ** 2 / 4 + (x2 - 2) ** 2 / 4,
        (x1 + 1) ** 2 / 49 + (x2 + 1) / 10,
        (x1 - 7) ** 2 / 4 + (x2 - 3) ** 2 / 4,
        (x1 - 4) ** 2 + (x2 - 7) ** 2,
    ]
    return np.dot([0.75, 0.75, 0.5, -0.2], exp(-np.array(exponents)))


def evaluate_otl_circuit(U):
    Rb1, Rb2, Rf, Rc1, Rc2, beta = _scale_columns(
        U, (50, 150), (25, 70), (0.5, 3), (1.2, 2.5), (0.25, 1.2), (50, 300)
    )
    gain = beta * (Rc2 + 9)
    Vb1 = 12 * Rb2 / (Rb1 + Rb2)
    return ((Vb1 + 0.74) * gain + 11.35 * Rf + 0.74 * Rf * gain / Rc1) / (gain + Rf)


def evaluate_forrester(U):
    return (6 * U[:, 0] - 2) ** 2 * sin(12 * U[:, 0] - 4)


class FunctionCase(NamedTuple):
    function: Callable
    input_count: int  # Including irrelevant inputs.
    row_count: int
    noise: float  # As a fraction of the function's standard deviation.

    def __str__(self):
        name = self.function.__name__.removeprefix("evaluate_")
        return f"{name} {self.row_count} x {self.input_count}, noise {self.noise}"


class FitResult(NamedTuple):
    error: float  # The RMSE against the noiseless function, divided by its standard deviation.
    seconds: float
    model: object
    X_test: np.ndarray
    y_test: np.ndarray  # With noise.


CASES = [
    FunctionCase(evaluate_branin, 2, 100, 0),
    FunctionCase(evaluate_borehole, 8, 400, 0),
    FunctionCase(evaluate_ishigami, 3, 500, 0),
    FunctionCase(evaluate_piston, 7, 1000, 0),
    FunctionCase(evaluate_friedman, 10, 500, 0.2),
    FunctionCase(evaluate_sine, 1, 300, 0),
    FunctionCase(evaluate_sine, 1, 400, 0.1),
    FunctionCase(evaluate_franke, 2, 200, 0),
    FunctionCase(evaluate_franke, 5, 400, 0.05),
    FunctionCase(evaluate_otl_circuit, 6, 200, 0),
    FunctionCase(evaluate_forrester, 1, 100, 0.1),
    FunctionCase(evaluate_ishigami, 6, 700, 0.1),
]


def fit_bpfast(X, y):
    return bpfast.train(X, y)


def fit_gaussian_process(X, y):
    """Fit an RBF kernel with one length scale per input."""
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    signal_kernel = kernels.ConstantKernel() * kernels.RBF(np.ones(X.shape[1]))
    noise_kernel = kernels.WhiteKernel(1e-2, (1e-10, 1))
    regressor = GaussianProcessRegressor(signal_kernel + noise_kernel, normalize_y=True)
    return make_pipeline(StandardScaler(), regressor).fit(X, y)


def measure_fit(fit_model, case):
    rng = np.random.default_rng(0)
    X = rng.random((case.row_count, case.input_count))
    X_test = rng.random((TEST_ROW_COUNT, case.input_count))
    y_true = case.function(X_test)
    noise_std = case.noise * y_true.std()
    y = case.function(X) + noise_std * rng.standard_normal(case.row_count)
    y_test = y_true + noise_std * rng.standard_normal(TEST_ROW_COUNT)
    with warnings.catch_warnings(action="ignore"):
        start_time = time.perf_counter()
        model = fit_model(X, y)
        seconds = time.perf_counter() - start_time
        rmse = np.sqrt(np.mean((model.predict(X_test) - y_true) ** 2))
    return FitResult(float(rmse / y_true.std()), seconds, model, X_test, y_test)


def benchmark_smooth_functions():
    """Error and time on smooth functions, relative to scikit-learn's Gaussian process."""
    for fit_model in fit_bpfast, fit_gaussian_process:  # Compile and import before timing.
        measure_fit(fit_model, CASES[0])
    error_ratios, time_ratios = [], []
    for case in CASES:
        result = measure_fit(fit_bpfast, case)
        peer_result = measure_fit(fit_gaussian_process, case)
        error_ratios.append(result.error / peer_result.error)
        time_ratios.append(result.seconds / peer_result.seconds)
        with warnings.catch_warnings(action="ignore"):
            low, high = result.model.predict_interval(result.X_test)
        coverage = np.mean((low <= result.y_test) & (result.y_test <= high))
        print(
            f"{case!s:<30} error {result.error:.2g}, {error_ratios[-1]:.2f}x; "
            f"time {result.seconds:.2f} s, {time_ratios[-1]:.2f}x; coverage {coverage:.3f}"
        )
    print(
        f"geometric means: error {statistics.geometric_mean(error_ratios):.2f}x, "
        f"time {statistics.geometric_mean(time_ratios):.2f}x"
    )
