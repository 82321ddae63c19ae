"""The per-thread loops for full-batch gradients and inference, and the `prange` that runs them.

A driver is a serial function of `(args, memory, start_stage, end_stage, worker, worker_count)`.
All workers finish a stage before any starts the next. The summation order depends only on the
problem's shape, so the results are bitwise identical for any `worker_count`.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable

import numba
import numpy as np
from numba import prange, types

from bpfast.kernels.compiling import compile_callback, compile_entry_point, jit_inline
from bpfast.kernels.tiled import steps
from bpfast.kernels.tiled.arguments import KernelArguments
from bpfast.kernels.tiled.gemm import copy_matrix
from bpfast.kernels.tiled.memory import (
    Pointer,
    advance_pointer,
    as_matrix,
    as_pointer,
    call_function,
    get_row_pointer,
    get_submatrix,
    swap_atomically,
)
from bpfast.kernels.tiled.simd import (
    broadcast_scalar,
    flush_denormals,
    get_lane_count,
    load_vector,
    restore_float_mode,
    store_vector,
)
from bpfast.kernels.tiled.tile import (
    LOSS_ROW,
    SQUARED_NORM_ROW,
    Tile,
    copy_row_major_theta,
    create_thread_context,
    get_activations,
    get_deltas,
    get_example_scalars,
    get_row_index,
    get_scratch,
    get_strip,
    get_tile,
    load_tile,
    split_range,
)

GRADIENT_STAGE_COUNT = 2


@jit_inline
def claim_chunk(args: KernelArguments, attempt: int, worker: int, worker_count: int) -> int:
    """Return the chunk for `worker`'s `attempt`, or -1 if another worker has claimed it.

    A worker takes its own chunks in order, and then steals from slower workers in reverse order.
    """
    schedule = args.schedule
    start = schedule.chunk_count * worker // worker_count
    end = schedule.chunk_count * (worker + 1) // worker_count
    chunk = start + attempt if start + attempt < end else (end - 1 - attempt) % schedule.chunk_count
    claim = advance_pointer(as_pointer(schedule.claims, np.int64), chunk)
    is_acquired = worker_count == 1 or (
        claim[0] != schedule.call_id
        and swap_atomically(claim, schedule.call_id) != schedule.call_id
    )
    return chunk if is_acquired else -1


def run_gradient(
    args: KernelArguments,
    memory: Pointer,
    start_stage: int,
    end_stage: int,
    worker: int,
    worker_count: int,
) -> None:
    """Stage 0 runs steps 1-4 into one Delta per chunk. Stage 1 sums the Deltas and runs step 5."""
    float_mode = flush_denormals()
    network, schedule, gradient = args.network, args.schedule, args.gradient
    context, lane_count = create_thread_context(args, memory, worker), get_lane_count(memory)
    cost_terms = as_pointer(gradient.cost_terms, np.float64)
    accumulators = as_pointer(gradient.accumulators, memory)
    if start_stage == 0:
        copy_row_major_theta(args, context)
        for attempt in range(schedule.chunk_count):
            chunk = claim_chunk(args, attempt, worker, worker_count)
            if chunk < 0:
                continue
            start, end = split_range(
                schedule.start, schedule.end, chunk, schedule.chunk_count, lane_count
            )
            Delta, loss = advance_pointer(accumulators, chunk * gradient.accumulator_size), 0.0
            capacity = args.layout.tile_capacity
            tile_count = (end - start + capacity - 1) // capacity
            for tile_index in range(tile_count):
                tile_start, tile_end = split_range(start, end, tile_index, tile_count, lane_count)
                tile = get_tile(args, memory, worker, context, tile_start, tile_end)
                load_tile(args, tile, tile.start + len(tile.x))
                steps.propagate_forward(args, tile)
                steps.compute_output_delta(args, tile)
                steps.compute_hidden_deltas(args, tile)
                steps.accumulate_all_strips(args, tile, Delta, tile_index > 0)
                steps.save_sparse_deltas(args, tile, schedule.start)
                loss += steps.sum_row(get_example_scalars(args, tile), LOSS_ROW)
            cost_terms[network.strip_count + chunk] = gradient.loss_scale * loss
    if end_stage == GRADIENT_STAGE_COUNT:
        loss_scale, weight_decay = gradient.loss_scale, gradient.weight_decay
        for strip_index in range(network.strip_count):
            strip = get_strip(network.strips, strip_index)
            if int(strip.work_fraction * worker_count) == worker:
                theta_start, _, _ = steps.get_theta_range(args, strip)
                output = advance_pointer(as_pointer(gradient.output, memory), theta_start)
                sums = steps.reduce_strip(args, strip, accumulators, schedule.chunk_count)
                cost_terms[strip_index] = steps.compute_strip_gradient(
                    args, strip, sums, loss_scale, weight_decay, output
                )
        if args.sparse.row_offsets:
            task = schedule.start, schedule.end, worker, worker_count, loss_scale, weight_decay
            update_number = 0  # write the gradient instead of updating the weights
            call_function(
                args.sparse.gradient_function, (args, get_scratch(context), *task, update_number)
            )
    restore_float_mode(float_mode)


def run_forward(
    args: KernelArguments,
    memory: Pointer,
    start_stage: int,
    end_stage: int,
    worker: int,
    worker_count: int,
) -> None:
    """Run step 1, and copy the requested tile rows to `args.per_example.output`."""
    _evaluate_examples(args, memory, worker, worker_count, with_backward=False)


def run_forward_backward(
    args: KernelArguments,
    memory: Pointer,
    start_stage: int,
    end_stage: int,
    worker: int,
    worker_count: int,
) -> None:
    """Like `run_forward`, but with steps 2-3, so deltas and squared gradient norms are valid."""
    _evaluate_examples(args, memory, worker, worker_count, with_backward=True)


@jit_inline
def _evaluate_examples(
    args: KernelArguments, memory: Pointer, worker: int, worker_count: int, with_backward: bool
) -> None:
    float_mode = flush_denormals()
    schedule, per_example, capacity = args.schedule, args.per_example, args.layout.tile_capacity
    context, width = create_thread_context(args, memory, worker), per_example.row_count
    copy_row_major_theta(args, context)
    for attempt in range(schedule.chunk_count):
        chunk = claim_chunk(args, attempt, worker, worker_count)
        if chunk < 0:
            continue
        start, end = split_range(
            schedule.start, schedule.end, chunk, schedule.chunk_count, capacity
        )
        for tile_start in range(start, end, capacity):
            example_count = min(capacity, end - tile_start)
            tile = get_tile(args, memory, worker, context, tile_start, tile_start + example_count)
            load_tile(args, tile, tile.start + len(tile.x))
            steps.propagate_forward(args, tile)
            if with_backward:
                steps.compute_output_delta(args, tile)
                steps.compute_hidden_deltas(args, tile)
                _compute_squared_gradient_norms(args, tile)
            offset = (tile_start - schedule.start) * width
            output = advance_pointer(as_pointer(per_example.output, memory), offset)
            requested = get_submatrix(tile.values, per_example.first_row, width, 0, example_count)
            copy_matrix(as_matrix(output, example_count, width, width, 1), requested.T)
    restore_float_mode(float_mode)


@jit_inline
def _compute_squared_gradient_norms(args: KernelArguments, tile: Tile) -> None:
    """Fill SQUARED_NORM_ROW. A layer's gradient is `delta * [1; a]'`, so the norms multiply."""
    scalars, (example_count, input_count) = get_example_scalars(args, tile), tile.x.shape
    input_norms = get_row_pointer(scalars, SQUARED_NORM_ROW)
    for e in range(example_count):
        if args.sparse.row_offsets:
            row = get_row_index(args, tile.start + e)
            input_norms[e] = 1 + as_pointer(args.sparse.squared_norms, scalars)[row]
        else:
            input_norms[e] = 1 + steps.sum_squares(get_row_pointer(tile.x, e), input_count)
    for e in range(0, example_count, get_lane_count(scalars)):
        input_squared = load_vector(scalars, SQUARED_NORM_ROW, e)
        total = broadcast_scalar(scalars, 0)
        for layer in range(1, args.network.output_layer + 1):
            a, delta = get_activations(args, tile, layer), get_deltas(args, tile, layer)
            a_squared, delta_squared = broadcast_scalar(a, 1), broadcast_scalar(a, 0)
            for j in range(a.shape[0]):
                a_squared = a_squared + load_vector(a, j, e) * load_vector(a, j, e)
                delta_squared = delta_squared + load_vector(delta, j, e) * load_vector(delta, j, e)
            total, input_squared = total + input_squared * delta_squared, a_squared
        store_vector(scalars, SQUARED_NORM_ROW, e, total)


def _run_stages_in_parallel(
    driver: int, args: int, memory: int, stage_count: int, worker_count: int
) -> None:
    """Run every stage on every worker. `driver` is an address, so this is compiled only once."""
    for stage in range(stage_count):
        for worker in prange(worker_count):
            call_function(driver, (args, memory, stage, stage + 1, np.int64(worker), worker_count))


class Driver:
    """A driver compiled as a C callback. Calls take addresses, and release the GIL."""

    def __init__(
        self,
        function: Callable[..., None],
        dtype: np.dtype,
        arguments_class: type = KernelArguments,
    ) -> None:
        record_type = numba.from_dtype(np.dtype(arguments_class))
        argument_types = record_type, types.CPointer(numba.from_dtype(dtype)), *[types.int64] * 4
        self.callback = compile_callback(function, dtype.name, argument_types)
        self.address = self.callback.address
        prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(argument_types))
        self.run_serial = prototype(self.address)

    def __call__(self, args: int, memory: int, stage_count: int, worker_count: int) -> None:
        if worker_count == 1:
            self.run_serial(args, memory, 0, stage_count, 0, 1)
        else:
            run_stages = compile_entry_point(_run_stages_in_parallel, parallel=True)
            run_stages(self.address, args, memory, stage_count, worker_count)


compile_driver = functools.cache(Driver)
