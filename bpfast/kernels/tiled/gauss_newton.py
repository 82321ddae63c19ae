"""The Gauss-Newton matrix `J'J`, accumulated per tile from steps 1-3 without storing `J`.

A weight's derivative is `delta[j] * a[i]`, so an entry of `J'J` is the sum over examples of
`(delta[j] delta[j']) * (a[i] a[i'])`. Within a layer both pair products are symmetric, which saves
half the work of BLAS's `syrk`. The sum over the outputs is taken inside the first of them.
"""

from __future__ import annotations

import functools
import math
from functools import partial
from itertools import combinations_with_replacement, pairwise
from typing import NamedTuple

import numpy as np

from bpfast.arrays.samples import SampleView, is_sparse
from bpfast.kernels.compiling import jit_helper, jit_inline
from bpfast.kernels.threads import AdaptiveExecutor, choose_thread_count
from bpfast.kernels.tiled import steps
from bpfast.kernels.tiled.arguments import KernelArguments
from bpfast.kernels.tiled.drivers import claim_chunk, compile_driver
from bpfast.kernels.tiled.gemm import copy_matrix, multiply_matrices
from bpfast.kernels.tiled.memory import (
    Pointer,
    advance_pointer,
    as_matrix,
    as_pointer,
    create_record_accessor,
    get_row_pointer,
    get_submatrix,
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
    WEIGHT_ROW,
    Tile,
    create_thread_context,
    get_activations,
    get_deltas,
    get_example_scalars,
    get_tile,
    load_tile,
    split_range,
)
from bpfast.kernels.tiled.workspace import (
    MIN_ROWS_PER_CALL,
    Workspace,
    compute_layout,
    round_down_to_power_of_two,
)
from bpfast.network import Network, Output
from bpfast.system.buffers import allocate_aligned_zeros, round_up

PAIRS_PER_BLOCK = 96  # pair products computed and consumed together, so that they stay in cache
MAX_CHUNKS = 16
MIN_CHUNK_ROWS = 192
MAX_ACCUMULATOR_ITEMS = 2**19  # over all chunks, though two chunks are always allowed
MULTIPLY_ADDS_PER_CALL = 2**32  # about 0.1 s, because a compiled call delays Ctrl-C

# One matrix product between two ranges of pairs, the shorter of which is `narrow`. A pair indexes
# two rows of a tile's factors, and its value is a sum of `term_count` products: one for
# activations, or one per output for deltas.
BLOCK_DTYPE = np.dtype(
    [
        ("narrow_start", np.int64),
        ("narrow_count", np.int64),
        ("narrow_term_count", np.int64),
        ("wide_start", np.int64),
        ("wide_count", np.int64),
        ("wide_term_count", np.int64),
        ("offset", np.int64),  # of the result in an accumulator
        ("row_stride", np.int64),
    ]
)
_get_block = create_record_accessor(BLOCK_DTYPE)


class _PairRange(NamedTuple):
    """The distinct pairs of two layers' activations, or of their deltas."""

    start: int
    pair_count: int
    term_count: int
    pair_indices: np.ndarray  # [i, j] is the index, within this range, of the pair of units i and j


class GaussNewtonPlan(NamedTuple):
    blocks: np.ndarray
    pairs: np.ndarray
    entry_indices: np.ndarray  # the accumulator index of each entry of J'J
    accumulator_size: int
    factor_row_count: int  # each layer's [1; a], then each output's deltas


@functools.lru_cache(maxsize=8)
def build_plan(sizes: tuple[int, ...], lane_count: int) -> GaussNewtonPlan:
    theta_offsets, output_count = Network(sizes).offsets, sizes[-1]
    a_rows = np.cumsum([0, *(size + 1 for size in sizes[:-1])])
    delta_rows = a_rows[-1] + np.cumsum([0, *sizes[1:]])
    radix = delta_rows[-1]  # encodes an unordered pair of rows as one integer
    blocks, pairs, offset = [], np.empty((0, 2), np.int64), 0
    entry_indices = np.empty((theta_offsets[-1], theta_offsets[-1]), np.intp)
    for layers in combinations_with_replacement(range(len(sizes) - 1), 2):
        ranges = []
        for first_rows, term_count in (a_rows, 1), (delta_rows, output_count):
            layer_rows = (np.arange(first_rows[n], first_rows[n + 1]) for n in layers)
            grid = np.meshgrid(*layer_rows, indexing="ij")
            keys = np.minimum(*grid) * radix + np.maximum(*grid)
            unique_keys, inverse = np.unique(keys, return_inverse=True)
            ranges.append(
                _PairRange(len(pairs), len(unique_keys), term_count, inverse.reshape(keys.shape))
            )
            pairs = np.concatenate([pairs, np.column_stack(np.divmod(unique_keys, radix))])
        a_pairs, delta_pairs = ranges
        is_a_narrow = a_pairs.pair_count <= delta_pairs.pair_count
        narrow, wide = (a_pairs, delta_pairs) if is_a_narrow else (delta_pairs, a_pairs)
        row_stride = round_up(wide.pair_count, lane_count)
        narrow_fields = narrow.start, narrow.pair_count, narrow.term_count
        for start in range(0, wide.pair_count, PAIRS_PER_BLOCK):
            pair_count = min(PAIRS_PER_BLOCK, wide.pair_count - start)
            wide_fields = wide.start + start, pair_count, wide.term_count
            blocks.append((*narrow_fields, *wide_fields, offset + start, row_stride))
        a_stride, delta_stride = (row_stride, 1) if is_a_narrow else (1, row_stride)
        indices = (
            offset
            + a_stride * a_pairs.pair_indices[:, None, :, None]
            + delta_stride * delta_pairs.pair_indices[:, None, :]
        )
        rows, columns = (slice(theta_offsets[n], theta_offsets[n + 1]) for n in layers)
        entry_indices[rows, columns] = indices.reshape(rows.stop - rows.start, -1)
        entry_indices[columns, rows] = entry_indices[rows, columns].T
        offset += narrow.pair_count * row_stride
    return GaussNewtonPlan(
        blocks=np.array(blocks, BLOCK_DTYPE),
        pairs=pairs,
        entry_indices=entry_indices,
        accumulator_size=offset,
        factor_row_count=int(a_rows[-1]) + output_count * sum(sizes[1:]),
    )


@jit_helper
def _gather_factors(args: KernelArguments, tile: Tile, factors: np.ndarray) -> int:
    """Fill `factors`, running steps 2 and 3 once per output. Return the delta rows per output."""
    network, example_count, row, output_start = args.network, len(tile.x), 0, 0
    for layer in range(network.output_layer):
        for e in range(0, example_count, get_lane_count(factors)):
            store_vector(factors, row, e, broadcast_scalar(factors, 1))
        a = get_activations(args, tile, layer)
        copy_matrix(get_submatrix(factors, row + 1, len(a), 0, example_count), a)
        row += 1 + len(a)
    h = get_activations(args, tile, network.output_layer)
    output_delta = get_deltas(args, tile, network.output_layer)
    weights = get_row_pointer(get_example_scalars(args, tile), WEIGHT_ROW)
    for k in range(len(h)):
        steps.set_one_hot_output_delta(args, tile, k)
        delta_k, h_k = get_row_pointer(output_delta, k), get_row_pointer(h, k)
        for e in range(example_count):  # the loss's second derivative with respect to z is h'(z)
            derivative = (
                h_k[e] if network.output_activation == Output.EXP else h_k[e] * (1 - h_k[e])
            )
            is_identity = network.output_activation == Output.IDENTITY
            delta_k[e] = math.sqrt(weights[e] * (1 if is_identity else derivative))
        steps.compute_hidden_deltas(args, tile)
        output_start = row
        for layer in range(1, network.output_layer + 1):
            delta = get_deltas(args, tile, layer)
            copy_matrix(get_submatrix(factors, row, len(delta), 0, example_count), delta)
            row += len(delta)
    return row - output_start


@jit_helper
def _multiply_pairs(
    products: np.ndarray, factors: np.ndarray, pairs: Pointer, term_count: int, term_stride: int
) -> None:
    """Set row `n` of `products` to pair `n`'s product, summed over terms `term_stride` apart."""
    for n in range(len(products)):
        i, j = pairs[2 * n], pairs[2 * n + 1]
        for e in range(0, products.shape[1], get_lane_count(products)):
            store_vector(products, n, e, load_vector(factors, i, e) * load_vector(factors, j, e))
        for offset in range(term_stride, term_count * term_stride, term_stride):
            for e in range(0, products.shape[1], get_lane_count(products)):
                term = load_vector(factors, i + offset, e) * load_vector(factors, j + offset, e)
                store_vector(products, n, e, load_vector(products, n, e) + term)


@jit_inline
def _accumulate_tile(
    args: KernelArguments, tile: Tile, work_matrix: Pointer, sums: Pointer, accumulate: bool
) -> None:
    plan, layout, example_count = args.gauss_newton, args.layout, len(tile.x)
    pairs, cached_narrow_start = as_pointer(plan.pairs, np.int64), -1
    rows = as_matrix(work_matrix, layout.work_matrix_rows, example_count, layout.value_stride, 1)
    term_stride = _gather_factors(args, tile, rows)
    for block_index in range(plan.block_count):
        block = _get_block(plan.blocks, block_index)
        wide = get_submatrix(rows, plan.factor_row_count, block.wide_count, 0, example_count)
        narrow_row = plan.factor_row_count + PAIRS_PER_BLOCK
        narrow = get_submatrix(rows, narrow_row, block.narrow_count, 0, example_count)
        if block.narrow_start != cached_narrow_start:
            cached_narrow_start = block.narrow_start
            narrow_pairs = advance_pointer(pairs, 2 * block.narrow_start)
            _multiply_pairs(narrow, rows, narrow_pairs, block.narrow_term_count, term_stride)
        wide_pairs = advance_pointer(pairs, 2 * block.wide_start)
        _multiply_pairs(wide, rows, wide_pairs, block.wide_term_count, term_stride)
        result = as_matrix(
            advance_pointer(sums, block.offset), len(narrow), len(wide), block.row_stride, 1
        )
        multiply_matrices(result, narrow, wide.T, accumulate, tile.context)


def run_gauss_newton(
    args: KernelArguments,
    memory: Pointer,
    start_stage: int,
    end_stage: int,
    worker: int,
    worker_count: int,
) -> None:
    """A driver that sums each chunk's part of `J'J` into that chunk's accumulator."""
    float_mode = flush_denormals()
    plan, layout, schedule = args.gauss_newton, args.layout, args.schedule
    context, lane_count = create_thread_context(args, memory, worker), get_lane_count(memory)
    work_offset = worker * layout.work_matrix_rows * layout.value_stride
    work_matrix = advance_pointer(as_pointer(layout.work_matrices, memory), work_offset)
    for attempt in range(schedule.chunk_count):
        chunk = claim_chunk(args, attempt, worker, worker_count)
        if chunk < 0:
            continue
        start, end = split_range(
            schedule.start, schedule.end, chunk, schedule.chunk_count, lane_count
        )
        sums = advance_pointer(as_pointer(plan.accumulators, memory), chunk * plan.accumulator_size)
        tile_count = (end - start + layout.tile_capacity - 1) // layout.tile_capacity
        for tile_index in range(tile_count):
            tile_start, tile_end = split_range(start, end, tile_index, tile_count, lane_count)
            tile = get_tile(args, memory, worker, context, tile_start, tile_end)
            load_tile(args, tile, tile_end)
            steps.propagate_forward(args, tile)
            _accumulate_tile(args, tile, work_matrix, sums, tile_index > 0)
    restore_float_mode(float_mode)


class GaussNewtonKernel:
    """A function from `theta` to `J'J` for dense samples. Not thread-safe."""

    def __init__(self, network: Network, samples: SampleView, threads: int | None) -> None:
        row_count, dtype = samples.row_count, samples.dtype
        layout = compute_layout(network, dtype, is_sparse(samples.X))
        self.plan = plan = build_plan(network.sizes, layout.lane_count)
        size = plan.accumulator_size
        call_count = math.ceil(row_count / max(MIN_ROWS_PER_CALL, MULTIPLY_ADDS_PER_CALL // size))
        self.call_ranges = list(
            pairwise(row_count * n // call_count for n in range(call_count + 1))
        )
        min_call_rows = row_count // call_count
        chunk_count = round_down_to_power_of_two(
            min(MAX_CHUNKS, min_call_rows // MIN_CHUNK_ROWS, max(2, MAX_ACCUMULATOR_ITEMS // size))
        )
        worker_count = min(chunk_count, choose_thread_count(threads, min_call_rows * size / 4))
        self.executor = AdaptiveExecutor(worker_count)
        self.workspace = workspace = Workspace(
            network,
            samples,
            tile_capacity=min(layout.tile_capacity, row_count),
            tile_count=worker_count,
            worker_count=worker_count,
        )
        workspace.set_chunk_count(chunk_count)
        pair_row_count = PAIRS_PER_BLOCK + plan.blocks["narrow_count"].max()
        workspace.allocate_work_matrices(plan.factor_row_count + pair_row_count + layout.lane_count)
        self.accumulators = allocate_aligned_zeros(chunk_count * size, dtype).reshape(-1, size)
        fields = workspace.args.gauss_newton
        fields.block_count, fields.factor_row_count = len(plan.blocks), plan.factor_row_count
        fields.accumulator_size = size
        workspace.bind_arrays(
            fields, blocks=plan.blocks, pairs=plan.pairs, accumulators=self.accumulators
        )
        self._task = partial(workspace.run_driver, compile_driver(run_gauss_newton, dtype), 1)

    def __call__(self, theta: np.ndarray) -> np.ndarray:
        self.workspace.bind_arrays(self.workspace.network_args, theta=theta)
        schedule, total = self.workspace.schedule_args, np.zeros(self.plan.accumulator_size)
        for start, end in self.call_ranges:
            schedule.start, schedule.end = start, end
            self.executor.run_task(self._task)
            for sums in self.accumulators:
                total += sums
        return total.take(self.plan.entry_indices, mode="clip")
