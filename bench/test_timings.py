"""Time the three kernels on ex4 with pytest-benchmark. Run `pytest bench`."""

import pytest

from bench import cases, gradients
from bpfast.kernels import KERNEL_NAMES


@pytest.mark.parametrize("kernel", KERNEL_NAMES)
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_cost_and_gradient(benchmark, kernel, dtype):
    benchmark.group = dtype
    case = cases.EX4._replace(dtype=dtype)
    compute_cost_and_gradient = gradients.prepare_bpfast(case, kernel=kernel)
    compute_cost_and_gradient()  # Compile before timing.
    cost, _ = benchmark(compute_cost_and_gradient)
    expected_cost, *_ = gradients.prepare_numpy(case)()
    assert cost == pytest.approx(expected_cost, rel=1e-5)
