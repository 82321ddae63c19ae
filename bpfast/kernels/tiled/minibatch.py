"""A sequence of minibatches in compiled code, including the weight updates.

Each batch has two stages. The workers divide steps 1-3 by tiles, and then steps 4-5 and the update
by strips, so a strip's gradient is consumed while it is in cache. For a small network, step 4 runs
in the first stage instead.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numba
import numpy as np
from numba import types
from numba.core.ccallback import CFunc

from bpfast.arrays.samples import SampleView, is_sparse
from bpfast.kernels.compiling import compile_callback, jit_helper, jit_inline
from bpfast.kernels.threads import AdaptiveExecutor, choose_thread_count
from bpfast.kernels.tiled import steps
from bpfast.kernels.tiled.arguments import ARGUMENTS_TYPE, KernelArguments
from bpfast.kernels.tiled.drivers import compile_driver
from bpfast.kernels.tiled.gemm import ThreadContext
from bpfast.kernels.tiled.memory import (
    Pointer,
    advance_pointer,
    as_pointer,
    call_function,
    cast_like,
    get_row_pointer,
)
from bpfast.kernels.tiled.simd import flush_denormals, get_lane_count, restore_float_mode
from bpfast.kernels.tiled.tile import (
    LOSS_ROW,
    WEIGHT_ROW,
    Tile,
    create_thread_context,
    get_dropout_mask,
    get_example_scalars,
    get_layer,
    get_scratch,
    get_strip,
    get_tile,
    load_tile,
    split_range,
)
from bpfast.kernels.tiled.workspace import Workspace, compute_layout, compute_rows_per_call
from bpfast.network import Network
from bpfast.system.buffers import allocate_aligned_zeros

STAGES_PER_BATCH = 2
UPDATE_COST_IN_EXAMPLES = 16  # a weight update takes about as long as this many examples
THREAD_OVERHEAD_RATIO = 8  # relative to a full batch, because the weights move between caches
MIN_SPLIT_BATCH_VECTORS = 4  # a smaller batch is not split for parallelism
# These divide a full-batch call's row count. Parallel calls are shorter, so that the executor can
# fall back to serial execution before many barriers have stalled.
SERIAL_CALL_DIVISOR, PARALLEL_CALL_DIVISOR = 4, 32


def run_minibatches(
    args: KernelArguments,
    memory: Pointer,
    start_stage: int,
    end_stage: int,
    worker: int,
    worker_count: int,
) -> None:
    """A driver whose stages `2 * n` and `2 * n + 1` process batch `n` of the current call."""
    float_mode = flush_denormals()
    network, minibatch, capacity = args.network, args.minibatch, args.layout.tile_capacity
    context = create_thread_context(args, memory, worker)
    cost_terms = as_pointer(args.gradient.cost_terms, np.float64)
    accumulators = as_pointer(args.gradient.accumulators, memory)
    for stage in range(start_stage, end_stage):
        batch_index = stage // STAGES_PER_BATCH
        start = args.schedule.start + batch_index * minibatch.batch_size
        end = min(start + minibatch.batch_size, args.schedule.end)
        tile_count = (end - start + capacity - 1) // capacity
        if stage % STAGES_PER_BATCH == 0:
            start_slot = tile_count * worker // worker_count
            end_slot = tile_count * (worker + 1) // worker_count
            worker_start, _ = split_range(
                start, end, start_slot, tile_count, get_lane_count(memory)
            )
            next_batch_start = worker_start + minibatch.batch_size
            for slot in range(start_slot, end_slot):
                tile = _get_batch_tile(args, memory, context, start, end, slot, tile_count)
                prefetch_position = (
                    tile.start + len(tile.x) if slot + 1 < end_slot else next_batch_start
                )
                load_tile(args, tile, prefetch_position)
                if minibatch.dropout > 0:
                    _sample_dropout_mask(args, tile)
                steps.propagate_forward(args, tile)
                steps.compute_output_delta(args, tile)
                steps.compute_hidden_deltas(args, tile)
                steps.save_sparse_deltas(args, tile, start)
                if args.gradient.accumulators:
                    Delta = advance_pointer(accumulators, slot * args.gradient.accumulator_size)
                    steps.accumulate_all_strips(args, tile, Delta, accumulate=np.bool_(False))
            continue

        m, loss = 0.0, 0.0
        for slot in range(tile_count):
            tile = _get_batch_tile(args, memory, context, start, end, slot, tile_count)
            scalars = get_example_scalars(args, tile)
            m += steps.sum_row(scalars, WEIGHT_ROW)
            loss += steps.sum_row(scalars, LOSS_ROW)
        if m == 0:
            continue
        if worker == 0:
            cost_terms[network.strip_count] += (end - start) * loss / m
        update_number = minibatch.update_count + batch_index + 1
        for strip_index in range(network.strip_count):
            strip = get_strip(network.strips, strip_index)
            if int(strip.work_fraction * worker_count) == worker:
                sums = get_scratch(context)
                gradient = advance_pointer(sums, strip.end - strip.start)
                if args.gradient.accumulators:
                    sums = steps.reduce_strip(args, strip, accumulators, tile_count)
                else:
                    for slot in range(tile_count):
                        tile = _get_batch_tile(args, memory, context, start, end, slot, tile_count)
                        steps.accumulate_strip(args, tile, strip, sums, accumulate=slot > 0)
                penalty = steps.compute_strip_gradient(
                    args, strip, sums, 1 / m, minibatch.lam / m, gradient
                )
                cost_terms[strip_index] += (end - start) * penalty
                theta_start, _, theta_end = steps.get_theta_range(args, strip)
                call_function(
                    minibatch.update_function,
                    (args, gradient, theta_start, theta_end - theta_start, update_number),
                )
        if args.sparse.row_offsets:
            task = start, end, worker, worker_count, 1 / m, minibatch.lam / m, update_number
            call_function(args.sparse.gradient_function, (args, get_scratch(context), *task))
    restore_float_mode(float_mode)


@jit_inline
def _get_batch_tile(
    args: KernelArguments,
    memory: Pointer,
    context: ThreadContext,
    start: int,
    end: int,
    slot: int,
    tile_count: int,
) -> Tile:
    tile_start, tile_end = split_range(start, end, slot, tile_count, get_lane_count(memory))
    return get_tile(args, memory, slot, context, tile_start, tile_end)


@jit_helper
def _sample_dropout_mask(args: KernelArguments, tile: Tile) -> None:
    """Hash the epoch's seed, the unit and the position, so that workers share no RNG state."""
    dropout = args.minibatch.dropout
    threshold, scale = np.uint32(dropout * 2.0**32), cast_like(1 / (1 - dropout), tile.x)
    for layer in range(1, args.network.output_layer):
        mask = get_dropout_mask(args, tile, layer)
        first_row = get_layer(args.network.layers, layer).first_row
        for j in range(mask.shape[0]):
            counter = _hash_integer(args.minibatch.dropout_seed + first_row + j) + tile.start
            row = get_row_pointer(mask, j)
            for e in range(mask.shape[1]):
                row[e] = scale if _hash_integer(counter + e) >= threshold else cast_like(0, row)


@jit_inline
def _hash_integer(value: int) -> np.uint32:
    """MurmurHash3's finaliser: each result bit depends on all of the low 32 bits of `value`."""
    bits = np.uint32(value)
    bits = np.uint32((bits ^ bits >> 16) * 0x85EBCA6B)
    bits = np.uint32((bits ^ bits >> 13) * 0xC2B2AE35)
    return np.uint32(bits ^ bits >> 16)


class UpdateRule(NamedTuple):
    """An optimiser's update function, its hyperparameters, and the arrays that it modifies."""

    function: Callable[[KernelArguments, Pointer, int, int, int], None]
    hyperparameters: tuple[float, ...]
    theta: np.ndarray
    moments: np.ndarray


@functools.cache
def _compile_update_function(function: Callable[..., None], dtype: np.dtype) -> CFunc:
    argument_types = ARGUMENTS_TYPE, types.CPointer(numba.from_dtype(dtype)), *[types.int64] * 3
    return compile_callback(function, dtype.name, argument_types)


class EpochRunner:
    """Runs epochs over `samples`, updating the rule's `theta` and `moments` in place."""

    def __init__(
        self,
        network: Network,
        samples: SampleView,
        rule: UpdateRule,
        *,
        batch_size: int,
        lam: float,
        dropout: float,
        threads: int | None,
    ) -> None:
        """A batch's penalty is `lam / (2 * m)` times the squared weights; `m` is its weight."""
        layout = compute_layout(network, samples.dtype, is_sparse(samples.X))
        tile_count = math.ceil(batch_size / layout.tile_capacity)
        if batch_size >= MIN_SPLIT_BATCH_VECTORS * layout.lane_count:
            # Round up to a power of two, at least 2, so that the workers get equal parts.
            tile_count = 1 << max(tile_count - 1, 1).bit_length()
        parallel_rows = batch_size if tile_count > 1 else UPDATE_COST_IN_EXAMPLES / 2
        multiply_adds = parallel_rows * network.weight_count / THREAD_OVERHEAD_RATIO
        self.executor = AdaptiveExecutor(choose_thread_count(threads, multiply_adds))
        self.workspace = workspace = Workspace(
            network,
            samples,
            tile_capacity=math.ceil(batch_size / tile_count),
            tile_count=tile_count,
            worker_count=self.executor.threads,
            has_dropout=dropout > 0,
        )
        # Between the stages, either the tiles or one Delta per tile move between cores. Choose
        # whichever is smaller.
        tile_items = 2 * batch_size * sum(network.sizes)
        if tile_count > 1 and tile_count * network.weight_count < tile_items:
            accumulators = allocate_aligned_zeros(
                tile_count * layout.accumulator_size, samples.dtype
            )
            workspace.bind_arrays(workspace.gradient_args, accumulators=accumulators)
        self.cost_terms = workspace.allocate_gradient_buffers(
            loss_count=1, position_count=batch_size
        )
        workspace.bind_arrays(workspace.network_args, theta=rule.theta)
        self._minibatch_args = fields = workspace.args.minibatch
        workspace.bind_arrays(
            fields, moments=rule.moments, hyperparameters=np.array(rule.hyperparameters, float)
        )
        fields.update_function = _compile_update_function(rule.function, samples.dtype).address
        fields.batch_size, fields.lam, fields.dropout = batch_size, lam, dropout
        fields.moment_stride = len(rule.theta)

        self.row_count = samples.row_count
        full_batch_rows = compute_rows_per_call(network, samples)
        divisor = SERIAL_CALL_DIVISOR if self.executor.threads == 1 else PARALLEL_CALL_DIVISOR
        update_cost = UPDATE_COST_IN_EXAMPLES * full_batch_rows // compute_rows_per_call(network)
        batches_per_call = max(1, full_batch_rows // divisor // (batch_size + update_cost))
        self.rows_per_call = batch_size * batches_per_call
        self._run_stages = partial(
            workspace.run_driver, compile_driver(run_minibatches, samples.dtype)
        )

    def run_epoch(
        self, learning_rate: float, update_count: int, dropout_seed: int
    ) -> tuple[float, float]:
        """Run one epoch after `update_count` earlier batches. Return its mean loss and penalty."""
        fields, schedule = self._minibatch_args, self.workspace.schedule_args
        fields.learning_rate, fields.dropout_seed = learning_rate, dropout_seed
        self.cost_terms.fill(0)
        for start in range(0, self.row_count, self.rows_per_call):
            row_count = min(self.rows_per_call, self.row_count - start)
            schedule.start, schedule.end = start, start + row_count
            fields.update_count = update_count + start // fields.batch_size
            stage_count = STAGES_PER_BATCH * math.ceil(row_count / fields.batch_size)
            self.executor.run_task(partial(self._run_stages, stage_count), row_count)
        penalties = self.cost_terms.tolist()
        loss = penalties.pop(self.workspace.network_args.strip_count)
        return loss / self.row_count, sum(penalties) / self.row_count
