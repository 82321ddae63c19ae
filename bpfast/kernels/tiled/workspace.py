"""Memory layout and allocation. Compiled code uses these addresses and sizes unchecked."""

from __future__ import annotations

import ctypes
import functools
import math
from typing import NamedTuple

import numpy as np

from bpfast.arrays.samples import SampleView, is_sparse
from bpfast.kernels.compiling import get_python_function
from bpfast.kernels.tiled import sparse
from bpfast.kernels.tiled.arguments import LAYER_DTYPE, STRIP_DTYPE, KernelArguments
from bpfast.kernels.tiled.drivers import Driver, compile_driver
from bpfast.kernels.tiled.gemm import (
    PACKED_ROWS,
    PACKED_STRIDE,
    PANEL_BYTES,
    compile_gemm,
    should_use_dot_products,
)
from bpfast.kernels.tiled.microkernels import BLOCK_ROWS, BLOCK_VECTORS
from bpfast.kernels.tiled.simd import VECTOR_BYTES
from bpfast.kernels.tiled.tile import SCALAR_ROW_COUNT, compile_row_converter
from bpfast.network import Network
from bpfast.system.buffers import CACHE_LINE, allocate_aligned_zeros, get_address, round_up

TILE_BYTES = 192 * 1024  # a tile and the next tile's inputs should stay in the L2 cache
MIN_TILE_CAPACITY, MAX_TILE_CAPACITY, MAX_LARGE_TILE_CAPACITY = 32, 128, 512  # in examples
STRIP_BYTES = 16 * 1024
LARGE_WEIGHT_BYTES = 2**20  # weights of this size exceed the L2 cache
MAX_ROW_MAJOR_THETA_BYTES = 400 * 1024  # dot products read all of Theta1 for every few examples
TRANSPOSE_COST = 3  # per item, in multiply-adds
# The ratio of the prefetch rate to the rate at which inputs are consumed.
SEQUENTIAL_PREFETCH_RATIO, SHUFFLED_PREFETCH_RATIO = 1.1, 2.5

# A compiled call lasts about 0.1 s, because it delays Ctrl-C.
MULTIPLY_ADDS_PER_CALL = 2**31
MIN_ROWS_PER_CALL = 2048  # fewer would leave a large network too few chunks to parallelise
UNIT_COST = 16  # the overhead per unit or per non-zero, in multiply-adds
NONZERO_COST_RATIO = 4  # a non-zero is memory-bound, and costs as much as this many dense inputs


class Layout(NamedTuple):
    """The sizes and tables that depend only on the network, the dtype and the sparsity."""

    lane_count: int
    layers: np.ndarray
    strips: np.ndarray
    unit_row_count: int
    tile_capacity: int  # the preferred number of examples per tile
    accumulator_size: int
    max_strip_size: int
    is_large: bool  # whether the weights exceed the L2 cache


@functools.lru_cache(maxsize=256)
def compute_layout(network: Network, dtype: np.dtype, is_csr: bool) -> Layout:
    lane_count, sizes = VECTOR_BYTES // dtype.itemsize, network.sizes
    first_rows = np.cumsum([0, *(round_up(size, lane_count) for size in sizes[1:])]).tolist()
    unit_row_count = first_rows[-1]
    layers = np.array(
        [(sizes[0], 0, 0), *zip(sizes[1:], network.offsets, first_rows, strict=False)], LAYER_DTYPE
    )
    if is_csr:  # `sparse.py` handles the first layer's weights, so its strip has only the biases
        strips = _build_strips((0, *sizes[1:]), lane_count, dtype.itemsize)
        input_width, dense_weight_count = sizes[1], network.weight_count - sizes[0] * sizes[1]
    else:
        strips = _build_strips(sizes, lane_count, dtype.itemsize)
        input_width, dense_weight_count = sizes[0], network.weight_count

    # Each tile reads and writes all of Delta, so a large network needs a large tile to amortise it.
    weight_bytes = dense_weight_count * dtype.itemsize
    is_large = weight_bytes >= LARGE_WEIGHT_BYTES
    example_bytes = (input_width + 2 * unit_row_count) * dtype.itemsize
    capacity = max(max(TILE_BYTES, weight_bytes) // example_bytes, MIN_TILE_CAPACITY)
    capacity = min(capacity, MAX_LARGE_TILE_CAPACITY if is_large else MAX_TILE_CAPACITY)
    line_items = CACHE_LINE // dtype.itemsize
    return Layout(
        lane_count=lane_count,
        layers=layers,
        strips=strips,
        unit_row_count=unit_row_count,
        tile_capacity=round_up(capacity, BLOCK_VECTORS * lane_count),
        accumulator_size=_pad_stride(int(strips["end"][-1]), lane_count, line_items),
        max_strip_size=int((strips["end"] - strips["start"]).max()),
        is_large=is_large,
    )


def _build_strips(sizes: tuple[int, ...], lane_count: int, itemsize: int) -> np.ndarray:
    strips, start, block_width = [], 0, BLOCK_VECTORS * lane_count
    for layer in range(1, len(sizes)):
        input_count, unit_count = sizes[layer - 1], sizes[layer]
        padded_units = round_up(unit_count, lane_count)
        # Vectorise the axis that wastes fewer lanes, counting the transposition of the other
        # operand. Vectorising along the first layer's inputs needs no transposition of X.
        cost_along_units = padded_units * (input_count + TRANSPOSE_COST)
        input_transpose_cost = TRANSPOSE_COST if layer > 1 else 0
        cost_along_inputs = round_up(input_count, lane_count) * (unit_count + input_transpose_cost)
        max_width = round_up(max(STRIP_BYTES // (unit_count * itemsize), 1), block_width)
        if input_count * unit_count * itemsize >= LARGE_WEIGHT_BYTES:
            # Use fewer strips, because each one reads all of the layer's deltas.
            max_width = round_up(max(max_width, PACKED_ROWS), block_width)
        for first_input in range(0, max(input_count, 1), max_width):
            width = min(max_width, input_count - first_input)
            weights_start = start + (padded_units if first_input == 0 else 0)
            if cost_along_units <= cost_along_inputs:
                strides, size = (1, padded_units), width * padded_units
            else:
                padded_width = round_up(width, lane_count)
                strides, size = (padded_width, 1), unit_count * padded_width
            end = weights_start + round_up(size, CACHE_LINE // itemsize)
            strips.append((layer, first_input, width, start, weights_start, end, *strides, 0.0))
            start = end
    table = np.array(strips, STRIP_DTYPE)
    table["work_fraction"] = (table["start"] + table["end"]) / (2 * start)
    return table


class Workspace:
    """A `KernelArguments` and the memory that it points to. Not thread-safe."""

    def __init__(
        self,
        network: Network,
        samples: SampleView,
        *,
        tile_capacity: int,
        tile_count: int,
        worker_count: int,
        examples_per_theta: int = 0,
        has_dropout: bool = False,
        input_read_count: int = 2,
    ) -> None:
        """Allocate `tile_count` tiles and `worker_count` thread contexts.

        `examples_per_theta` is the number of examples evaluated with the same weights, over which
        a row-major copy of Theta1 is amortised; 0 disables that copy. `input_read_count` is the
        number of matrix products that read each input: one in step 1, and one in step 4.
        """
        dtype, is_csr = samples.dtype, is_sparse(samples.X)
        self.network, self.dtype, self.worker_count = network, dtype, worker_count
        self.layout = layout = compute_layout(network, dtype, is_csr)
        self.args = args = KernelArguments(gemm_function=compile_gemm(dtype).address)
        # ctypes creates a new view on each access to a nested record, so keep the frequent ones.
        self.network_args, self.gradient_args = args.network, args.gradient
        self.schedule_args, self.sparse_args = args.schedule, args.sparse
        self.network_args.layers = get_address(layout.layers)
        self.network_args.output_layer = len(network.sizes) - 1
        self.network_args.strips = get_address(layout.strips)
        self.network_args.strip_count = len(layout.strips)
        self.network_args.activation = network.activation
        self.network_args.output_activation = network.output_activation
        self.gradient_args.accumulator_size = layout.accumulator_size

        fields, line_items = args.layout, CACHE_LINE // dtype.itemsize
        input_count, unit_count = network.sizes[:2]
        fields.tile_capacity = round_up(tile_capacity, layout.lane_count)
        input_width = unit_count if is_csr else input_count
        fields.input_stride = _pad_stride(input_width, layout.lane_count, line_items)
        fields.value_stride = _pad_stride(fields.tile_capacity, layout.lane_count, line_items)
        fields.scalars_row = layout.unit_row_count
        fields.deltas_row = fields.scalars_row + SCALAR_ROW_COUNT
        fields.targets_row = fields.deltas_row + layout.unit_row_count
        fields.dropout_row = fields.targets_row + network.sizes[-1]
        value_row_count = fields.dropout_row + (layout.unit_row_count if has_dropout else 0)
        inputs_size = fields.tile_capacity * fields.input_stride
        fields.tile_size = round_up(inputs_size + value_row_count * fields.value_stride, line_items)

        fields.contexts_offset = tile_count * fields.tile_size
        fields.has_row_major_theta = (
            examples_per_theta > 2 * unit_count
            and not (is_csr or layout.is_large)
            and get_python_function(should_use_dot_products)(
                unit_count, input_count, layout.lane_count
            )
            and unit_count * input_count * dtype.itemsize <= MAX_ROW_MAJOR_THETA_BYTES
        )
        if fields.has_row_major_theta:
            scratch_size = unit_count * fields.input_stride
        else:
            scratch_size = 2 * layout.max_strip_size  # a strip's Delta and its gradient
        if is_csr:
            scratch_size += 2 * fields.input_stride + sparse.UPDATE_SEGMENT_SIZE
        fields.context_size = round_up(
            (CACHE_LINE + PANEL_BYTES) // dtype.itemsize + scratch_size, line_items
        )
        if layout.is_large:
            fields.packed_a_offset = fields.context_size
            fields.context_size += PACKED_ROWS * PACKED_STRIDE

        self.memory = allocate_aligned_zeros(
            fields.contexts_offset + worker_count * fields.context_size, dtype
        )
        self.addresses = ctypes.addressof(args), get_address(self.memory)
        self._bound_arrays: dict[tuple[type, str], np.ndarray | None] = {}
        self.sparse_rows = sparse.SparseRows.from_samples(samples) if is_csr else None
        self._bind_samples(samples, input_read_count)

    def bind_arrays(self, record: ctypes.Structure, **arrays: np.ndarray | None) -> None:
        """Store each array's address in that field of the nested `record`, and keep it alive."""
        for field, array in arrays.items():
            self._bound_arrays[type(record), field] = array
            setattr(record, field, get_address(array))

    def run_driver(self, driver: Driver, stage_count: int, worker_count: int) -> None:
        self.schedule_args.call_id += 1  # this releases every chunk's claim
        if self.sparse_args.baseline:
            compile_driver(sparse.run_baseline_products, self.dtype)(
                *self.addresses, 1, worker_count
            )
        driver(*self.addresses, stage_count, worker_count)

    def set_chunk_count(self, chunk_count: int) -> None:
        """Split each call's positions into `chunk_count` chunks."""
        self.schedule_args.chunk_count = chunk_count
        if chunk_count > 1:
            claims = allocate_aligned_zeros(chunk_count, np.dtype(np.int64))
            self.bind_arrays(self.schedule_args, claims=claims)

    def allocate_gradient_buffers(self, loss_count: int, position_count: int) -> np.ndarray:
        """Allocate step 5's buffers for up to `position_count` examples, and return the cost terms.

        They are one per strip, then `loss_count` losses, then one per sparse column block.
        """
        dense_count = len(self.layout.strips) + loss_count
        cost_terms = np.zeros(dense_count + (sparse.COLUMN_BLOCK_COUNT if self.sparse_rows else 0))
        self.bind_arrays(self.gradient_args, cost_terms=cost_terms)
        if self.sparse_rows:
            max_row_length = int(np.diff(self.sparse_rows.row_offsets).max())
            self.sparse_args.max_row_length = max_row_length
            self.sparse_args.gradient_function = sparse.compile_gradient_function(
                self.dtype
            ).address
            self.bind_arrays(
                self.sparse_args,
                block_penalties=cost_terms[dense_count:],
                selected_entries=allocate_aligned_zeros(
                    self.worker_count * (max_row_length + 1), np.dtype(np.int64)
                ),
                first_layer_deltas=allocate_aligned_zeros(
                    position_count * self.args.layout.input_stride, self.dtype
                ),
                first_layer_Delta=allocate_aligned_zeros(
                    math.prod(self.network.sizes[:2]), self.dtype
                ),
            )
        return cost_terms

    def allocate_work_matrices(self, row_count: int) -> None:
        """Allocate one matrix per worker, with `row_count` rows and one column per tile example."""
        fields = self.args.layout
        fields.work_matrix_rows = row_count
        size = self.worker_count * fields.work_matrix_rows * fields.value_stride
        self.bind_arrays(fields, work_matrices=allocate_aligned_zeros(size, self.dtype))

    def prepare_sparse_norms(self) -> None:
        if self.sparse_rows and not self.sparse_args.squared_norms:
            self.bind_arrays(
                self.sparse_args, squared_norms=self.sparse_rows.compute_squared_norms()
            )

    def _bind_samples(self, samples: SampleView, input_read_count: int) -> None:
        fields, X, y = self.args.samples, samples.X, samples.y
        self.bind_arrays(fields, weights=samples.weights, row_indices=samples.row_indices)
        if y is not None and y.ndim == 1:
            self.bind_arrays(fields, labels=y)
        elif y is not None:
            self.bind_arrays(fields, targets=y)
        if self.sparse_rows:
            products = allocate_aligned_zeros(
                sparse.COLUMN_BLOCK_COUNT * self.args.layout.input_stride, self.dtype
            )
            self.bind_arrays(
                self.sparse_args, **self.sparse_rows._asdict(), baseline_products=products
            )
            # GEMM always prefetches from `X`, and an unmapped address would cost a page walk.
            self.bind_arrays(fields, X=self.sparse_rows.values)
            self.sparse_args.forward_function = sparse.compile_forward_function(self.dtype).address
            return
        assert samples.feature_indices is None or samples.bounds is not None
        self.bind_arrays(fields, X=X, feature_indices=samples.feature_indices)
        if samples.scaling is not None:
            # A user may have assigned arrays of any dtype or shape.
            shift, factor = (
                np.array(array, np.float64).reshape(self.network.sizes[0])
                for array in samples.scaling
            )
            self.bind_arrays(fields, shift=shift, factor=factor)
            if samples.bounds is not None:
                # An infinite bound of a constant input scales to NaN, which clips nothing.
                with np.errstate(all="ignore"):
                    lower, upper = samples.scaling.transform(np.array(samples.bounds)).astype(
                        self.dtype
                    )
                self.bind_arrays(fields, lower_bounds=lower, upper_bounds=upper)
        fields.row_count, fields.column_count = X.shape
        fields.row_bytes = X.shape[1] * X.itemsize
        fields.can_read_in_place = (
            not (fields.row_indices or fields.shift) and X.dtype == self.dtype
        )
        fields.convert_function = compile_row_converter(self.dtype, X.dtype).address
        # Prefetch the next tile's inputs at about the rate at which the micro-kernels consume them.
        block_size = self.layout.lane_count * BLOCK_VECTORS * BLOCK_ROWS
        iterations_per_row = input_read_count * (self.network.weight_count / block_size)
        ratio = SHUFFLED_PREFETCH_RATIO if fields.row_indices else SEQUENTIAL_PREFETCH_RATIO
        stride = math.ceil(fields.row_bytes / iterations_per_row * ratio)
        self.args.layout.prefetch_stride_bytes = min(CACHE_LINE, stride)


def _pad_stride(count: int, lane_count: int, line_items: int) -> int:
    """Round `count` up to whole vectors. Long rows avoid an even number of cache lines.

    Such a stride would map the rows to only a few cache sets.
    """
    stride = round_up(count, lane_count)
    if stride > 4 * line_items and stride % (2 * line_items) == 0:
        return stride + line_items
    return stride


def compute_rows_per_call(network: Network, samples: SampleView | None = None) -> int:
    """Return the maximum row count of one compiled call. Without `samples`, assume dense rows."""
    input_count, unit_count = network.sizes[:2]
    row_cost = network.weight_count + UNIT_COST * sum(network.sizes)
    if samples is not None and is_sparse(X := samples.X):
        equivalent_inputs = NONZERO_COST_RATIO * X.nnz // X.shape[0]
        row_cost += (equivalent_inputs - input_count) * (unit_count + UNIT_COST)
    return max(MIN_ROWS_PER_CALL, MULTIPLY_ADDS_PER_CALL // row_cost)


def round_down_to_power_of_two(count: int) -> int:
    """Return at least 1. Common core counts divide such a number of chunks evenly."""
    return 1 << (max(count, 1).bit_length() - 1)
