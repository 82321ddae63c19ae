"""Full-batch gradients and training, against NumPy, SciPy, PyTorch and JAX."""

import itertools
import os
import subprocess
import sys
import tracemalloc
from typing import NamedTuple
from unittest import mock

import numba
import numpy as np

import bpfast
from bench import gradients
from bench.cases import EX4, EX4_FLOAT32, SIMPLE_CHAINS, Case, sample_cases
from bench.harness import (
    WorkerPool,
    compute_speedup,
    measure_median_seconds,
    print_speedup_summary,
    print_times,
)
from bench.peak_flops import measure_peak_flops

TARGET_COST = 0.35
AVX2_ENVIRONMENT = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+bmi,+bmi2",
    "OPENBLAS_CORETYPE": "Haswell",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}


class GradientResult(NamedTuple):
    case: Case
    speedup: float
    peak_fraction: float  # bpfast's FLOP/s divided by the CPU's peak.


def _compare_gradients(pool, case, round_count=7, seconds_per_round=0.2):
    peak_flops = measure_peak_flops(case.dtype)
    times = pool.time_jobs(
        gradients.create_jobs(case), gradients.get_tolerance(case), round_count, seconds_per_round
    )
    peak_fraction = case.flop_count / times["bpfast"] / peak_flops
    print_times(str(case), times, f"{peak_fraction:.0%} of peak")
    return GradientResult(case, compute_speedup(times), peak_fraction)


def benchmark_gradient():
    """One cost and gradient: ex4 in both precisions, and SimpleChains.jl's example."""
    gigaflops = measure_peak_flops("float64") / 1e9
    print(f"peak {gigaflops:.0f} GFLOP/s in float64, threading layer {numba.threading_layer()}")
    with WorkerPool() as pool:
        for case in EX4, EX4_FLOAT32, SIMPLE_CHAINS:
            _compare_gradients(pool, case)


def benchmark_kernels():
    """The three kernels on ex4."""
    with WorkerPool() as pool:
        for case in EX4, EX4_FLOAT32:
            jobs = {
                "bpfast": (gradients.prepare_bpfast, (case, None, "tiled")),
                "loop": (gradients.prepare_bpfast, (case, None, "loop")),
                "vectorised": (gradients.prepare_bpfast, (case, None, "vectorised")),
            }
            times = pool.time_jobs(jobs, gradients.get_tolerance(case))
            note = f"loop / vectorised {times['loop'] / times['vectorised']:.2f}"
            print_times(str(case), times, note)


def benchmark_avx2():
    """ex4 with every library restricted to AVX2."""
    # The worker processes inherit the environment.
    with mock.patch.dict(os.environ, AVX2_ENVIRONMENT), WorkerPool() as pool:
        for case in EX4, EX4_FLOAT32:
            times = pool.time_jobs(gradients.create_jobs(case), gradients.get_tolerance(case))
            print_times(str(case), times)


def benchmark_sweep(seed=0, case_count=60, chart_path=None):
    """One cost and gradient on --count random shapes, sampled with --seed."""
    with WorkerPool() as pool:
        results = [
            _compare_gradients(pool, case, round_count=5, seconds_per_round=0.06)
            for case in sample_cases(seed, case_count)
        ]
    speedups_by_width = {"layers of up to 128 units": [], "wider layers": []}
    for result in results:
        if max(result.case.layer_sizes[1:]) <= 128:
            speedups_by_width["layers of up to 128 units"].append(result.speedup)
        else:
            speedups_by_width["wider layers"].append(result.speedup)
    for title, speedups in speedups_by_width.items():
        if speedups:
            print_speedup_summary(title, speedups)
    if chart_path:
        _plot_sweep(results, seed, chart_path)


def _plot_sweep(results, seed, path):
    from matplotlib.figure import Figure

    figure = Figure((10, 4), layout="constrained")
    speedup_axes, peak_axes = figure.subplots(1, 2, sharex=True)
    for dtype, marker in ("float64", "o"), ("float32", "^"):
        selected = [result for result in results if result.case.dtype == dtype]
        widths = [max(result.case.hidden_sizes) for result in selected]
        speedups = [result.speedup for result in selected]
        percentages = [100 * result.peak_fraction for result in selected]
        speedup_axes.plot(widths, speedups, marker, label=dtype, alpha=0.8)
        peak_axes.plot(widths, percentages, marker, alpha=0.8)
    speedup_axes.axhline(1, color="black", linewidth=0.8)
    speedup_axes.set(xscale="log", yscale="log", ylabel="speedup over the fastest peer")
    speedup_axes.set_yticks([1, 1.5, 2, 3, 5, 10, 20], ["1", "1.5", "2", "3", "5", "10", "20"])
    speedup_axes.set_xticks([4, 16, 64, 128, 512], ["4", "16", "64", "128", "512"])
    speedup_axes.minorticks_off()
    speedup_axes.legend()
    peak_axes.set(ylabel="% of the multiply-add peak", ylim=(0, 100))
    for axes in speedup_axes, peak_axes:
        axes.set_xlabel("widest hidden layer")
        axes.grid(alpha=0.3)
    figure.suptitle(f"One cost and gradient on {len(results)} shapes sampled with seed {seed}")
    figure.savefig(path, dpi=90)


def benchmark_wide_layers():
    """One cost and gradient with two hidden layers of 512 to 4,096 units."""
    with WorkerPool() as pool:
        for dtype, width in itertools.product(("float32", "float64"), (512, 1024, 2048, 4096)):
            case = Case(2000, (784, width, width, 10), "relu", "softmax", dtype)
            _compare_gradients(pool, case, round_count=3, seconds_per_round=0.1)


def _prepare_bpfast_training(seed):
    X, y = bpfast.load_digits()

    def train_to_target():
        model = bpfast.train(
            X, y, lam=1, iters=500, seed=seed, callback=lambda run: run.cost <= TARGET_COST
        )
        assert model.history[-1] <= TARGET_COST

    return train_to_target


def _create_initial_parameters(seed):
    """Return bpfast's initial weights for ex4 as `[W1, b1, W2, b2]`."""
    network = EX4.network
    parameters = []
    for Theta in network.layers(network.random_weights(seed)):
        parameters += [Theta[:, 1:].T, Theta[:, 0]]
    return parameters


def _prepare_scipy_training(seed, blas_threads):
    from scipy.optimize import minimize
    from threadpoolctl import ThreadpoolController

    objective = gradients.create_numpy_objective(EX4)
    initial_parameters = _create_initial_parameters(seed)
    split_indices = np.cumsum([parameter.size for parameter in initial_parameters])[:-1]
    if blas_threads is not None:
        # SciPy bundles a second BLAS, whose threads contend with those of NumPy's.
        for library in ThreadpoolController().lib_controllers:
            if "scipy.libs" in library.filepath:
                library.set_num_threads(blas_threads)

    def compute_cost_and_gradient(theta):
        pairs = zip(np.split(theta, split_indices), initial_parameters, strict=True)
        W1, b1, W2, b2 = (values.reshape(parameter.shape) for values, parameter in pairs)
        cost, *layer_gradients = objective([(W1, b1), (W2, b2)])
        return cost, np.concatenate([gradient.ravel() for gradient in layer_gradients])

    def stop_at_target(intermediate_result):  # SciPy requires this parameter name.
        if intermediate_result.fun <= TARGET_COST:
            raise StopIteration

    def train_to_target():
        theta = np.concatenate([parameter.ravel() for parameter in initial_parameters])
        result = minimize(
            compute_cost_and_gradient, theta, jac=True, method="L-BFGS-B", callback=stop_at_target
        )
        assert result.fun <= TARGET_COST

    return train_to_target


def _prepare_torch_training(seed):
    import torch

    compute_cost, parameters = gradients.create_torch_objective(EX4)

    def compute_cost_and_gradient():
        for parameter in parameters:
            parameter.grad = None
        cost = compute_cost()
        if cost.item() <= TARGET_COST:
            raise StopIteration  # `torch.optim.LBFGS` has no callback.
        cost.backward()
        return cost

    def train_to_target():
        for parameter, initial in zip(parameters, _create_initial_parameters(seed), strict=True):
            parameter.data.copy_(torch.tensor(initial))
        solver = torch.optim.LBFGS(
            parameters, max_iter=500, history_size=10, line_search_fn="strong_wolfe"
        )
        try:
            solver.step(compute_cost_and_gradient)
        except StopIteration:
            return
        raise AssertionError(f"PyTorch did not reach TARGET_COST={TARGET_COST} with seed={seed}")

    return train_to_target


def benchmark_training():
    """Training ex4 from random weights to a cost of 0.35, for five seeds."""
    speedups = []
    with WorkerPool() as pool:
        for seed in range(5):
            jobs = {
                "bpfast": (_prepare_bpfast_training, (seed,)),
                "SciPy": (_prepare_scipy_training, (seed, None)),
                "SciPy (bundled BLAS on 1 thread)": (_prepare_scipy_training, (seed, 1)),
                "PyTorch": (_prepare_torch_training, (seed,)),
            }
            times = pool.time_jobs(jobs, round_count=3)
            print_times(f"seed {seed}", times)
            speedups.append(compute_speedup(times))
    print_speedup_summary(f"to a cost of {TARGET_COST}", speedups)


def benchmark_scaling():
    """Scaling with threads and rows, memory overhead, and the slowdown under CPU contention."""
    with WorkerPool() as pool:
        _measure_thread_scaling(pool)
        _measure_row_scaling(pool)
    _measure_memory_overhead()
    _measure_contention_slowdown()


def _measure_thread_scaling(pool):
    fashion_case = Case(60_000, (784, 128, 10), "relu", "softmax", "float32", "fashion")
    for case in EX4, EX4._replace(row_count=50_000), fashion_case:
        jobs = {
            "bpfast": (gradients.prepare_bpfast, (case, 2)),
            "one thread": (gradients.prepare_bpfast, (case, 1)),
        }
        print_times(str(case), pool.time_jobs(jobs, tolerance=0))


def _measure_row_scaling(pool):
    for case in EX4, EX4._replace(row_count=50_000), SIMPLE_CHAINS:
        larger_case = case._replace(row_count=10 * case.row_count)
        jobs = {
            "bpfast": (gradients.prepare_bpfast, (case,)),
            "10x rows": (gradients.prepare_bpfast, (larger_case,)),
        }
        print_times(str(case), pool.time_jobs(jobs))


def _measure_memory_overhead():
    for row_count in 5_000, 50_000, 500_000:
        X, Y = EX4._replace(row_count=row_count).create_data()
        theta = EX4.network.random_weights()
        bpfast.Objective(EX4.network, X[:5000], Y[:5000])(theta)  # Compile before tracing.
        tracemalloc.start()
        bpfast.Objective(EX4.network, X, Y)(theta)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        print(f"{row_count:,} examples: {peak_bytes / 1e6:.1f} MB in addition to the data")


def _measure_contention_slowdown():
    X, y = bpfast.load_digits()

    def train_model():
        return bpfast.train(X, y, lam=1, iters=50)

    idle_seconds = measure_median_seconds(train_model, 3)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy_process:
        try:
            contended_seconds = measure_median_seconds(train_model, 5)
        finally:
            busy_process.kill()
    print(
        f"training ex4: {1000 * idle_seconds:.0f} ms on an idle machine, "
        f"{1000 * contended_seconds:.0f} ms with one core busy, "
        f"{contended_seconds / idle_seconds:.2f}x"
    )
