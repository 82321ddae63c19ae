"""Per-example outputs, losses, activations and deltas from the tiled steps."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from bpfast.arrays.samples import Inputs, SampleView, is_sparse
from bpfast.arrays.validation import create_sample_view, require_feature_count, require_finite
from bpfast.errors import DivergedError
from bpfast.kernels.threads import choose_thread_count, run_on_threads
from bpfast.kernels.tiled.arguments import ScheduleArguments
from bpfast.kernels.tiled.drivers import compile_driver, run_forward, run_forward_backward
from bpfast.kernels.tiled.tile import LOSS_ROW, SQUARED_NORM_ROW
from bpfast.kernels.tiled.workspace import Workspace, compute_layout, compute_rows_per_call
from bpfast.network import Network
from bpfast.system.buffers import get_address

MAX_BLOCK_ITEMS = 2**20  # per block of `iterate_outputs`
MAX_FAST_PATH_ROWS = 16
CHUNKS_PER_WORKER = 4  # so that a faster worker can steal from a slower one
FORWARD_COST_RATIO = 0.25  # of a forward pass to a gradient evaluation


class GradientFactors(NamedTuple):
    """One array per layer after the input layer, with one row per example."""

    activations: list[np.ndarray]
    deltas: list[np.ndarray]


class PerExampleEvaluator:
    """A network bound to samples. Not thread-safe.

    The inputs need no prior check for NaN or infinity, because step 1 turns both into NaN outputs.
    """

    def __init__(self, network: Network, samples: SampleView, threads: int | None = None) -> None:
        self.network, self.samples = network, samples
        layout, row_count = (
            compute_layout(network, samples.dtype, is_sparse(samples.X)),
            samples.row_count,
        )
        self.first_rows = layout.layers["first_row"][1:].tolist()
        self.worker_count = choose_thread_count(
            threads, row_count * network.weight_count * FORWARD_COST_RATIO
        )
        self.workspace = Workspace(
            network,
            samples,
            tile_capacity=min(layout.tile_capacity, row_count),
            tile_count=self.worker_count,
            worker_count=self.worker_count,
            examples_per_theta=row_count,
            input_read_count=1,
        )
        self.workspace.set_chunk_count(
            1 if self.worker_count == 1 else CHUNKS_PER_WORKER * self.worker_count
        )

    def compute_outputs(self, theta: np.ndarray) -> np.ndarray:
        first_row = self.first_rows[-1]
        return self._compute_values(
            run_forward, theta, first_row, first_row + self.network.sizes[-1]
        )

    def iterate_outputs(self, theta: np.ndarray) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """Yield `(positions, outputs, losses)` blockwise. The losses include the sample weights."""
        first_row = self.first_rows[-1]
        end_row = self.workspace.args.layout.scalars_row + LOSS_ROW + 1
        block_size = max(1, MAX_BLOCK_ITEMS // (end_row - first_row))
        for start in range(0, self.samples.row_count, block_size):
            positions = slice(start, min(start + block_size, self.samples.row_count))
            values = self._compute_values(run_forward, theta, first_row, end_row, positions)
            yield positions, values[:, : self.network.sizes[-1]], values[:, -1]

    def compute_activations(self, theta: np.ndarray) -> list[np.ndarray]:
        end_row = self.workspace.args.layout.scalars_row
        return self._split_layers(self._compute_values(run_forward, theta, 0, end_row))

    def compute_losses_and_norms(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each example's loss, and the Euclidean norm of its gradient."""
        first_row = self.workspace.args.layout.scalars_row
        self.workspace.prepare_sparse_norms()
        end_row = first_row + SQUARED_NORM_ROW + 1
        values = self._compute_values(run_forward_backward, theta, first_row, end_row)
        return values[:, LOSS_ROW], np.sqrt(values[:, SQUARED_NORM_ROW])

    def compute_gradient_factors(self, theta: np.ndarray) -> GradientFactors:
        layout = self.workspace.args.layout
        self.workspace.prepare_sparse_norms()
        values = self._compute_values(run_forward_backward, theta, 0, layout.targets_row)
        return GradientFactors(
            activations=self._split_layers(values),
            deltas=self._split_layers(values[:, layout.deltas_row :]),
        )

    def _split_layers(self, values: np.ndarray) -> list[np.ndarray]:
        layers = zip(self.first_rows, self.network.sizes[1:], strict=True)
        return [values[:, start : start + unit_count] for start, unit_count in layers]

    def _compute_values(
        self,
        driver: Callable,
        theta: np.ndarray,
        first_row: int,
        end_row: int,
        positions: slice = slice(None),
    ) -> np.ndarray:
        """Run `driver`, and return the tile rows `first_row` to `end_row` as columns."""
        workspace, dtype = self.workspace, self.samples.dtype
        schedule, per_example = workspace.schedule_args, workspace.args.per_example
        start, end, _ = positions.indices(self.samples.row_count)
        values = np.empty((end - start, end_row - first_row), dtype)
        workspace.network_args.theta = get_address(theta)
        per_example.first_row, per_example.row_count = first_row, end_row - first_row
        task = partial(workspace.run_driver, compile_driver(driver, dtype), 1)
        rows_per_call = compute_rows_per_call(self.network, self.samples)
        for position in range(start, end, rows_per_call):
            schedule.start, schedule.end = position, min(position + rows_per_call, end)
            per_example.output = get_address(values[position - start :])
            run_on_threads(self.worker_count, task)
        # A NaN reaches the first output, or the loss if the outputs were not requested.
        if math.isnan(values[:, max(self.first_rows[-1] - first_row, 0)].max()):
            require_finite(self.samples)
            raise DivergedError("the outputs are NaN: the inputs or the weights are too large")
        return values


@dataclass(slots=True)
class _PreparedCall:
    """A forward pass that is bound to its own input and output buffers."""

    inputs: np.ndarray
    outputs: np.ndarray
    schedule: ScheduleArguments
    run: Callable[[], None]
    evaluator: PerExampleEvaluator  # keeps the workspace alive


class Predictor:
    """Computes outputs for any `X`. Small inputs reuse a workspace, whose setup would dominate."""

    def __init__(
        self,
        network: Network,
        theta: np.ndarray,
        feature_count: int | None = None,
        attach_transform: Callable[[SampleView], SampleView] | None = None,
    ) -> None:
        self.network, self.theta, self.attach_transform = network, theta, attach_transform
        self.feature_count = feature_count or network.sizes[0]
        self._call_pool: list[_PreparedCall] = []  # grows to one per concurrent caller

    def compute_outputs(self, X: Inputs, threads: int | None) -> np.ndarray:
        if (
            type(X) is np.ndarray
            and X.shape[1:] == (self.feature_count,)
            and 0 < len(X) <= MAX_FAST_PATH_ROWS
            and X.dtype.kind in "fiub"
        ):
            try:
                call = self._call_pool.pop()
            except IndexError:
                call = self._prepare_call()
            call.schedule.end = row_count = len(X)
            call.inputs[:row_count] = X
            call.run()
            outputs = call.outputs[:row_count].copy()
            self._call_pool.append(call)
            # On NaN, fall through to the general path, which raises the specific error.
            if not math.isnan(outputs.item(0) if row_count == 1 else outputs.max()):
                return outputs
        return self._create_evaluator(X, threads).compute_outputs(self.theta)

    def _create_evaluator(self, X: Inputs, threads: int | None) -> PerExampleEvaluator:
        samples = create_sample_view(X, self.theta.dtype)
        require_feature_count(self.feature_count, samples)
        if self.attach_transform:
            samples = self.attach_transform(samples)
        return PerExampleEvaluator(self.network, samples, threads)

    def _prepare_call(self) -> _PreparedCall:
        inputs = np.zeros((MAX_FAST_PATH_ROWS, self.feature_count))
        evaluator = self._create_evaluator(inputs, threads=1)
        outputs = evaluator.compute_outputs(self.theta)  # the arguments still point to this array
        driver, workspace = compile_driver(run_forward, self.theta.dtype), evaluator.workspace
        run = partial(driver.run_serial, *workspace.addresses, 0, 1, 0, 1)  # one stage, one worker
        return _PreparedCall(inputs, outputs, workspace.schedule_args, run, evaluator)
