"""The tiled kernel's full-batch gradient, callable from Python and from compiled code."""

from __future__ import annotations

import math
import operator
from functools import partial, reduce
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from bpfast.arrays.samples import SampleView, is_sparse
from bpfast.kernels.compiling import jit_inline
from bpfast.kernels.threads import AdaptiveExecutor, choose_thread_count
from bpfast.kernels.tiled.arguments import ARGUMENTS_DTYPE
from bpfast.kernels.tiled.drivers import GRADIENT_STAGE_COUNT, compile_driver, run_gradient
from bpfast.kernels.tiled.inference import PerExampleEvaluator
from bpfast.kernels.tiled.memory import as_pointer, call_function, create_record_accessor
from bpfast.kernels.tiled.workspace import (
    Workspace,
    compute_layout,
    compute_rows_per_call,
    round_down_to_power_of_two,
)
from bpfast.network import Network
from bpfast.system.buffers import allocate_aligned_zeros, get_address

MAX_CHUNKS = 16
MIN_CHUNK_ROWS = 96  # fewer would not amortise writing and summing the chunk's own Delta
MAX_MATERIALIZED_ITEMS = 2**17  # inputs up to this size are scaled and gathered once, not per pass
MAX_ACCUMULATOR_BYTES = 256 * 2**20


class _GradientBuffers(NamedTuple):
    workspace: Workspace
    cost_terms: np.ndarray


class Kernel:
    def __init__(self, network: Network, samples: SampleView, threads: int | None) -> None:
        row_count, is_csr = samples.row_count, is_sparse(samples.X)
        if not is_csr and row_count * network.sizes[0] <= MAX_MATERIALIZED_ITEMS:
            samples = samples.materialize_rows()
        self.network, self.samples, self.threads = network, samples, threads
        self.layout = compute_layout(network, samples.dtype, is_csr)
        self.multiply_add_count = row_count * network.weight_count
        call_count = math.ceil(row_count / compute_rows_per_call(network, samples))
        self.call_ranges = list(
            pairwise(row_count * n // call_count for n in range(call_count + 1))
        )
        min_call_rows = row_count // call_count
        self.chunk_count = self._choose_chunk_count(min_call_rows)
        thread_count = choose_thread_count(threads, min_call_rows * network.weight_count)
        self.executor = AdaptiveExecutor(min(self.chunk_count, thread_count))
        self._driver = compile_driver(run_gradient, samples.dtype)
        self._buffer_pool: list[_GradientBuffers] = []  # grows to one per concurrent caller
        # By worker count: the table's address, and the objects that it must keep alive.
        self._pass_tables: dict[int, tuple[int, object]] = {}

    def _choose_chunk_count(self, row_count: int) -> int:
        Delta_bytes = self.layout.accumulator_size * self.samples.dtype.itemsize
        limit_by_rows = row_count // max(MIN_CHUNK_ROWS, self.layout.tile_capacity * 3 // 4)
        limit_by_memory = max(2, MAX_ACCUMULATOR_BYTES // Delta_bytes)
        return round_down_to_power_of_two(min(MAX_CHUNKS, limit_by_rows, limit_by_memory))

    def _allocate_buffers(self, worker_count: int) -> _GradientBuffers:
        row_count = self.samples.row_count
        workspace = Workspace(
            self.network,
            self.samples,
            tile_capacity=min(self.layout.tile_capacity, row_count),
            tile_count=worker_count,
            worker_count=worker_count,
            examples_per_theta=row_count,
        )
        workspace.set_chunk_count(self.chunk_count)
        start, end = self.call_ranges[-1]  # no range is longer than the last
        cost_terms = workspace.allocate_gradient_buffers(self.chunk_count, end - start)
        accumulators = allocate_aligned_zeros(
            self.chunk_count * self.layout.accumulator_size, self.samples.dtype
        )
        workspace.bind_arrays(workspace.gradient_args, accumulators=accumulators)
        workspace.schedule_args.end = row_count
        return _GradientBuffers(workspace, cost_terms)

    def compute_gradient(
        self, theta: np.ndarray, loss_scale: float, weight_decay: float
    ) -> tuple[float, np.ndarray]:
        try:
            buffers = self._buffer_pool.pop()
        except IndexError:
            buffers = self._allocate_buffers(self.executor.threads)
        workspace, cost_terms = buffers
        schedule_args, gradient_args = workspace.schedule_args, workspace.gradient_args
        task = partial(workspace.run_driver, self._driver, GRADIENT_STAGE_COUNT)
        workspace.network_args.theta = get_address(theta)
        gradient_args.loss_scale, gradient_args.weight_decay = loss_scale, weight_decay
        cost, gradient = 0.0, np.empty_like(theta)
        for start, end in self.call_ranges:
            partial_gradient = np.empty_like(theta) if start else gradient
            schedule_args.start, schedule_args.end = start, end
            gradient_args.output = get_address(partial_gradient)
            self.executor.run_task(task)
            # Add left to right, to match `run_gradient_pass` bitwise.
            cost = reduce(operator.add, cost_terms.tolist(), cost)
            if start:
                gradient += partial_gradient
            gradient_args.weight_decay = 0.0  # only the first call adds the regularisation
        self._buffer_pool.append(buffers)
        return cost, gradient

    def compute_outputs(self, theta: np.ndarray) -> np.ndarray:
        return PerExampleEvaluator(self.network, self.samples, self.threads).compute_outputs(theta)

    @property
    def compiled_gradient(self) -> Kernel | None:
        return self if len(self.call_ranges) == 1 and not is_sparse(self.samples.X) else None

    def get_pass_table(self, worker_count: int) -> int:
        if worker_count not in self._pass_tables:
            workspaces = [self._allocate_buffers(1).workspace for _ in range(worker_count)]
            records = [(self._driver.address, *workspace.addresses) for workspace in workspaces]
            table = np.array(records, PASS_DTYPE)
            self._pass_tables[worker_count] = table.ctypes.data, (table, workspaces)
        address, _ = self._pass_tables[worker_count]
        return address


# The addresses with which one worker evaluates the gradient serially.
PASS_DTYPE = np.dtype([("driver", np.int64), ("args", np.int64), ("memory", np.int64)])
_get_pass = create_record_accessor(PASS_DTYPE)
_get_arguments = create_record_accessor(ARGUMENTS_DTYPE)


@jit_inline
def run_gradient_pass(
    pass_table: int, worker: int, theta: int, gradient: int, loss_scale: float, weight_decay: float
) -> float:
    """`Kernel.compute_gradient` for compiled code: arrays are addresses. Return the cost."""
    addresses = _get_pass(pass_table, worker)
    args = _get_arguments(addresses.args, 0)
    args.network.theta, args.gradient.output = theta, gradient
    args.gradient.loss_scale, args.gradient.weight_decay = loss_scale, weight_decay
    call_function(
        addresses.driver, (addresses.args, addresses.memory, 0, GRADIENT_STAGE_COUNT, 0, 1)
    )
    cost, cost_terms = 0.0, as_pointer(args.gradient.cost_terms, np.float64)
    for n in range(args.network.strip_count + args.schedule.chunk_count):
        cost += cost_terms[n]
    return cost
