"""The kernels match the reference on any network. test_processes.py reruns this for other CPUs."""

import itertools
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse, special

import bpfast
from bpfast import kernels
from bpfast.arrays.samples import Scaling
from bpfast.kernels import threads, vectorised
from bpfast.kernels.tiled.inference import PerExampleEvaluator
from bpfast.kernels.tiled.input_jacobian import compute_logits_and_jacobian
from bpfast.network import Activation, Output
from bpfast.objective import Objective
from bpfast.optimizers import create_optimizer
from bpfast.optimizers.stopping import StoppingCriteria
from bpfast.system import buffers

TOLERANCES = {"float64": 1e-12, "float32": 3e-5}
GUARD_ITEMS = 256
ALLOCATING_MODULES = (
    "loop",
    "tiled.workspace",
    "tiled.kernel",
    "tiled.minibatch",
    "tiled.gauss_newton",
)
LAYER_SIZES = st.one_of(st.integers(1, 20), st.sampled_from([25, 31, 32, 33, 64, 65, 97, 130]))
ROW_COUNTS = st.one_of(
    st.integers(1, 20),
    st.builds(int.__add__, st.sampled_from([32, 64, 128, 192, 256, 1536]), st.integers(-1, 1)),
)


@pytest.fixture(autouse=True)
def force_parallel_execution(monkeypatch):
    monkeypatch.setattr(threads, "MIN_MULTIPLY_ADDS_PER_THREAD", 1)


class BufferGuards:
    """Pads every buffer with NaN. An out-of-bounds write changes it, and a read corrupts a result.

    It also substitutes for the `np` module, so `empty` and `empty_like` keep NumPy's names.
    """

    def __init__(self):
        self.padded_buffers = []

    def copy_with_guards(self, array):
        sentinel = np.nan if array.dtype.kind == "f" else np.iinfo(array.dtype).max
        padded = buffers.allocate_aligned_zeros(array.size + 2 * GUARD_ITEMS, array.dtype)
        padded[:] = sentinel
        self.padded_buffers.append((padded, sentinel))
        inner = padded[GUARD_ITEMS:-GUARD_ITEMS].reshape(array.shape)
        inner[:] = array
        return inner

    def __enter__(self):
        self.patch = pytest.MonkeyPatch()
        for module in ALLOCATING_MODULES:
            self.patch.setattr(
                f"bpfast.kernels.{module}.allocate_aligned_zeros", self.allocate_zeros
            )
        self.patch.setattr(
            "bpfast.optimizers.minibatch_solver.allocate_aligned_zeros", self.allocate_zeros
        )
        for module in "kernel", "inference", "input_jacobian":
            self.patch.setattr(f"bpfast.kernels.tiled.{module}.np", self)
        return self

    def allocate_zeros(self, shape, dtype=float):
        return self.copy_with_guards(np.zeros(shape, dtype))

    zeros = allocate_zeros

    def empty(self, shape, dtype):
        return self.copy_with_guards(np.full(shape, np.nan, dtype))

    def empty_like(self, array):
        return self.empty(array.shape, array.dtype)

    def __getattr__(self, name):
        return getattr(np, name)

    def __exit__(self, *_):
        self.patch.undo()
        for padded, sentinel in self.padded_buffers:
            np.testing.assert_array_equal([padded[:GUARD_ITEMS], padded[-GUARD_ITEMS:]], sentinel)


@st.composite
def problems(draw):
    """Draw a reference objective and its weights."""
    input_count = draw(st.one_of(LAYER_SIZES, st.sampled_from([400, 1100])))
    sizes = [input_count, *draw(st.lists(LAYER_SIZES, min_size=1, max_size=4))]
    network = bpfast.Network(
        sizes, draw(st.sampled_from(Activation)), draw(st.sampled_from(Output))
    )
    row_count, output_count, random = (
        draw(ROW_COUNTS),
        sizes[-1],
        np.random.default_rng(draw(st.integers(0, 999))),
    )
    X = (
        random.normal(size=(row_count, input_count))
        * (random.random((row_count, input_count)) < 0.7)
        / 2
    )
    if draw(st.booleans()):  # zero margins as in images, sometimes covering the whole row
        left, right = np.sort(
            random.integers(input_count + 1, size=(2, row_count // 7 + 1)), axis=0
        )
        X[(np.arange(input_count) < left[:, None]).repeat(7, axis=0)[:row_count]] = 0
        X[(np.arange(input_count) >= right[:, None]).repeat(7, axis=0)[:row_count]] = 0
    storage_dtype = draw(st.sampled_from(["float64", "float32", "uint8", "int16"]))
    X = X.astype(storage_dtype) if "float" in storage_dtype else (X > 0.3).astype(storage_dtype)
    X = draw(st.sampled_from([np.ascontiguousarray, np.asfortranarray, sparse.csr_array]))(X)
    y, classes = random.dirichlet(np.ones(output_count), row_count), None
    if output_count > 1 and draw(st.booleans()):
        y, classes = random.integers(output_count, size=row_count), range(output_count)
    weights = np.append(1, random.integers(3, size=row_count - 1)) if draw(st.booleans()) else None
    dtype, lam = draw(st.sampled_from(list(TOLERANCES))), draw(st.sampled_from([0, 2.5]))
    full_objective = Objective(
        network, X, y, lam, "vectorised", dtype=dtype, classes=classes, sample_weight=weights
    )
    samples = full_objective.samples
    if draw(st.booleans()):
        samples = samples._replace(
            scaling=Scaling(random.random(input_count) / 4, random.random(input_count))
        )
    if draw(st.booleans()):
        samples = samples.select_rows(np.append(0, random.permutation(row_count)[: row_count - 1]))
    return Objective.from_samples(network, samples, lam, "vectorised", None), (
        network.random_weights(random) / 2
    ).astype(dtype)


def copy_samples_with_guards(samples, guards):
    arrays = {name: value for name, value in samples._asdict().items() if type(value) is np.ndarray}
    return samples._replace(
        **{name: guards.copy_with_guards(value) for name, value in arrays.items()}
    )


def assert_close(actual, expected, tolerance):
    assert np.linalg.norm(np.subtract(actual, expected, dtype=float)) <= tolerance * (
        np.linalg.norm(expected) + 1e-2
    )


@settings(max_examples=1000)
@given(problems(), st.sampled_from(["tiled", "tiled", "loop"]), st.integers(2, 5))
def test_kernels_match_reference_for_any_thread_count(problem, kernel, thread_count):
    reference, theta = problem
    network, tolerance = reference.network, TOLERANCES[theta.dtype.name]
    cost, gradient = reference(theta)
    with BufferGuards() as guards:
        samples, theta = (
            copy_samples_with_guards(reference.samples, guards),
            guards.copy_with_guards(theta),
        )
        serial, parallel = (
            Objective.from_samples(network, samples, reference.lam, kernel, n)
            for n in (1, thread_count)
        )
        serial(2 * theta)  # leaves stale values in every buffer
        actual, outputs = serial(theta), serial.outputs(theta)
        assert_close(actual[0], cost, tolerance)
        assert_close(actual[1], gradient, tolerance)
        assert_close(outputs, reference.outputs(theta), tolerance)
        assert actual[1].dtype == theta.dtype
        parallel_result = parallel(theta)
        assert parallel_result[0] == actual[0] and np.array_equal(parallel_result[1], actual[1])
        assert np.array_equal(parallel.outputs(theta), outputs)
        if not sparse.issparse(samples.X):
            assert np.array_equal(samples.X, reference.samples.X)


@settings(max_examples=300)
@given(problems(), st.sampled_from([1, 3, 16, 65, 200, 600]), st.integers(2, 4))
def test_minibatch_epoch_matches_reference_sgd(problem, batch_size, thread_count):
    reference, theta = problem
    network, samples = reference.network, reference.samples
    samples = samples.select_rows(np.arange(min(samples.row_count, 4 * batch_size + 2)))
    expected, velocity = theta.astype(float), 0
    for first in range(0, samples.row_count, batch_size):
        batch = samples.select_rows(np.arange(first, min(first + batch_size, samples.row_count)))
        if batch.compute_total_weight() > 0:
            batch_objective = Objective.from_samples(
                network, batch, reference.lam, "vectorised", None
            )
            velocity = 0.5 * velocity - 0.01 * batch_objective(expected)[1]
            expected = expected + velocity
    settings = {
        "learning_rate": 0.01,
        "momentum": 0.5,
        "nesterov": False,
        "shuffle": False,
        "lambda_per_batch": True,
    }
    with BufferGuards() as guards:
        sgd, results = create_optimizer("sgd", batch_size=batch_size, **settings), []
        for count in 1, thread_count:
            objective = Objective.from_samples(
                network, copy_samples_with_guards(samples, guards), reference.lam, "tiled", count
            )
            solver = sgd.create_solver(objective, theta, 0, StoppingCriteria(1))
            solver.run_iteration()
            results.append((solver.cost, solver.theta))
    assert_close(results[0][1] - theta, expected - theta, 100 * TOLERANCES[theta.dtype.name])
    assert results[0][0] == results[1][0] and np.array_equal(results[0][1], results[1][1])


@settings(max_examples=60)
@given(problems())
def test_per_example_losses_and_norms_match_single_row_reference(problem):
    reference, theta = problem
    network, samples = reference.network, reference.samples._replace(weights=None)
    with BufferGuards() as guards:
        losses, norms = PerExampleEvaluator(
            network, copy_samples_with_guards(samples, guards), 3
        ).compute_losses_and_norms(theta)
    for position in {0, samples.row_count // 2, samples.row_count - 1}:
        loss, gradient = Objective.from_samples(
            network, samples.select_rows(np.array([position])), 0, "vectorised", None
        )(theta)
        assert_close(losses[position], loss, TOLERANCES[theta.dtype.name])
        assert_close(norms[position], np.linalg.norm(gradient), TOLERANCES[theta.dtype.name])


@settings(max_examples=100)
@given(
    st.lists(st.integers(1, 17), min_size=2, max_size=4),
    ROW_COUNTS,
    st.sampled_from(Activation),
    st.sampled_from(["identity", "exp", "sigmoid"]),
    st.sampled_from(list(TOLERANCES)),
    st.integers(2, 4),
)
def test_gauss_newton_matches_reference_within_its_buffers(
    sizes, row_count, activation, output, dtype, thread_count
):
    random, network = np.random.default_rng(row_count), bpfast.Network(sizes, activation, output)
    X, Y = random.random((row_count, sizes[0])), random.random((row_count, sizes[-1]))
    samples = Objective(network, X, Y, dtype=dtype, sample_weight=random.random(row_count)).samples
    theta = network.random_weights(random).astype(dtype)
    expected = vectorised.compute_gauss_newton_matrix(network, samples, theta)
    with BufferGuards() as guards:
        samples, theta = copy_samples_with_guards(samples, guards), guards.copy_with_guards(theta)
        serial, parallel = (
            kernels.create_gauss_newton_function("tiled", network, samples, count)
            for count in (1, thread_count)
        )
        serial(2 * theta)  # leaves stale values in every buffer
        actual = serial(theta)
        assert_close(actual, expected, TOLERANCES[dtype])
        assert np.array_equal(parallel(theta), actual)


@settings(max_examples=100)
@given(
    problems().filter(lambda problem: not sparse.issparse(problem[0].samples.X)), st.integers(1, 4)
)
def test_input_jacobian_matches_reference_within_its_buffers(problem, thread_count):
    reference, theta = problem
    network, tolerance = reference.network, TOLERANCES[theta.dtype.name]
    Thetas, output_count = network.layers(theta), network.sizes[-1]
    X = np.concatenate([X for X, _, _ in reference.samples.iterate_blocks(output_count)])
    a, z = vectorised.propagate_forward(network, Thetas, X)
    with BufferGuards() as guards:
        samples = copy_samples_with_guards(reference.samples, guards)
        logits, jacobian = compute_logits_and_jacobian(
            network, guards.copy_with_guards(theta), samples, thread_count
        )
    assert_close(logits, z[-1], tolerance)
    assert np.isfinite(jacobian).all()
    for k in {0, output_count // 2, output_count - 1}:
        one_hot = np.tile(np.eye(output_count)[k], (len(X), 1))
        first_delta = vectorised.compute_deltas(network, Thetas, a, one_hot)[0]
        assert_close(jacobian[:, k], first_delta @ Thetas[0][:, 1:], tolerance)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("row_count", [1, 2, 3, 4, 5, 17])
def test_all_layer_width_combinations_match_reference_on_few_rows(dtype, row_count):
    random = np.random.default_rng(row_count)
    for sizes in itertools.product([1, 2, 17, 70], repeat=4):
        network = bpfast.Network(sizes, "tanh", "identity")
        X, Y = (random.normal(size=(row_count, sizes[end])).astype(dtype) for end in (0, -1))
        actual, expected = (
            np.append(*Objective(network, X, Y, 1, kernel)(network.random_weights()))
            for kernel in ("tiled", "vectorised")
        )
        assert_close(actual, expected, TOLERANCES[dtype])


def test_guards_cover_every_module_that_allocates():
    package = Path(kernels.__file__).parent
    modules = {
        ".".join(path.relative_to(package).with_suffix("").parts)
        for path in package.rglob("*.py")
        if "allocate_aligned" in path.read_text()
    }
    assert modules == set(ALLOCATING_MODULES)


def test_guards_detect_out_of_bounds_write():
    with pytest.raises(AssertionError), BufferGuards() as guards:
        inner = guards.allocate_zeros(4)
        np.lib.stride_tricks.as_strided(inner, (5,))[4] = 1


@pytest.mark.parametrize("kernel", kernels.KERNEL_NAMES)
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("output", ["sigmoid", "softmax"])
@pytest.mark.parametrize("activation", Activation)
def test_saturated_units_give_finite_cost_and_gradient(kernel, dtype, output, activation):
    network, random = bpfast.Network((5, 7, 300), activation, output), np.random.default_rng(0)
    X, y = 1e3 * random.normal(size=(40, 5)), random.integers(300, size=40)
    settings = {"dtype": dtype, "classes": range(300)}
    for size in 0, 1e3:
        theta = size * network.random_weights()
        cost, gradient = Objective(network, X, y, 1, kernel, **settings)(theta)
        assert np.isfinite(gradient).all()
        assert cost == pytest.approx(
            Objective(network, X, y, 1, "vectorised", **settings)(theta)[0], rel=1e-4
        )


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_vector_math_is_accurate_to_a_few_ulp(dtype):
    sizes = np.geomspace(1e-20, 80, 4000)
    z = np.concatenate([-sizes, sizes]).astype(dtype)[:, None]
    exact, tolerance = z.astype(np.longdouble), {"rtol": 6 * np.finfo(dtype).eps}
    identity_theta = np.array([0, 1, 0, 1], dtype)
    for activation, expected in ("sigmoid", special.expit(exact)), ("tanh", np.tanh(exact)):
        network = bpfast.Network((1, 1, 1), activation, "identity")
        np.testing.assert_allclose(
            Objective(network, z, z).outputs(identity_theta), expected, **tolerance
        )
    network = bpfast.Network((1, 1), output_activation="exp")
    np.testing.assert_allclose(
        Objective(network, z, abs(z)).outputs(identity_theta[:2]), np.exp(exact), **tolerance
    )
    softplus = Objective(bpfast.Network((1, 1)), z, 0 * z)
    losses, _ = PerExampleEvaluator(softplus.network, softplus.samples).compute_losses_and_norms(
        identity_theta[:2]
    )
    np.testing.assert_allclose(losses, np.logaddexp(0, exact[:, 0]), **tolerance)


@pytest.mark.parametrize("kernel", kernels.KERNEL_NAMES)
def test_results_are_unchanged_when_rows_span_several_calls(kernel, monkeypatch):
    random, network = np.random.default_rng(0), bpfast.Network((9, 6, 3))
    X, y, theta = (
        random.normal(size=(1000, 9)),
        random.integers(3, size=1000),
        network.random_weights(),
    )
    full_objective = Objective(network, X, y, 3, "vectorised")
    cost, gradient, outputs = *full_objective(theta), full_objective.outputs(theta)
    for module in "kernel", "inference":
        monkeypatch.setattr(f"bpfast.kernels.tiled.{module}.compute_rows_per_call", lambda *_: 301)
    monkeypatch.setattr(type(full_objective.samples).iterate_raw_blocks, "__defaults__", (9 * 301,))
    objective = Objective(network, X, y, 3, kernel)
    assert_close(np.append(*objective(theta)), np.append(cost, gradient), 1e-13)
    assert_close(objective.outputs(theta), outputs, 1e-13)


@pytest.mark.parametrize("activation", Activation)
def test_dropout_gradient_matches_finite_differences(activation):
    """A fixed seed fixes the dropout mask, so an epoch's cost is a function of the weights."""
    random, network = np.random.default_rng(0), bpfast.Network((4, 9, 7, 2), activation, "identity")
    objective = Objective(network, random.normal(size=(30, 4)), random.normal(size=(30, 2)), 1)
    sgd = create_optimizer("sgd", learning_rate=1.0, momentum=0.0, dropout=0.3)

    def evaluate_with_dropout(theta):
        solver = sgd.create_solver(objective, theta, 0, StoppingCriteria(1))
        solver.run_iteration()
        return solver.cost, theta - solver.theta

    theta = network.random_weights()
    assert bpfast.check_gradient(evaluate_with_dropout, theta).passed
    assert evaluate_with_dropout(theta)[0] != pytest.approx(objective(theta)[0], rel=1e-3)
