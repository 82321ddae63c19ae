"""`SampleView`: validated arrays, the only form in which data reaches a kernel."""

from __future__ import annotations

import mmap
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, TypeGuard

import numpy as np
from numpy.typing import ArrayLike

from bpfast.arrays.custom_loss import CustomLoss

if TYPE_CHECKING:
    from pandas import DataFrame
    from scipy.sparse import csr_array, sparray

# What users may pass. Other libraries' frames, and Dask collections, are accepted like these.
Inputs: TypeAlias = "ArrayLike | sparray | DataFrame"
Matrix: TypeAlias = "np.ndarray | csr_array"

FLOAT_DTYPES = (np.dtype(np.float64), np.dtype(np.float32))
KERNEL_DTYPES = (*FLOAT_DTYPES, np.dtype(np.uint8))  # Kernels read these without a copy.
BLOCK_ITEMS = 2**21  # NumPy code processes this many values at a time, to bound its memory.
CACHED_ITEMS = 2**17  # A block of this many values stays in the cache over several passes.


class Scaling(NamedTuple):
    """The affine map `(x - shift) * factor`, with a shift and a factor for each column."""

    shift: np.ndarray
    factor: np.ndarray

    def transform(self, values: np.ndarray) -> np.ndarray:
        return (values - self.shift) * self.factor

    def inverse_transform(self, values: np.ndarray) -> np.ndarray:
        return values / self.factor + self.shift


class Bounds(NamedTuple):
    """The minimum and the maximum of each column."""

    low: np.ndarray
    high: np.ndarray


class SampleView(NamedTuple):
    """Features, targets and weights, with a row selection and a transform that apply lazily.

    Input `i` of a network is column `feature_indices[i]` of `X`, clipped to `bounds` and then
    transformed by `scaling`. `y` and `weights` have an entry for every row of `X`. The *active*
    rows are those in `row_indices`.
    """

    X: Matrix  # A C-ordered array of one of `KERNEL_DTYPES`, or a CSR matrix.
    dtype: np.dtype  # The precision of the computation.
    y: np.ndarray | None = None  # Class indices (int32), or a matrix of `dtype`.
    weights: np.ndarray | None = None
    scaling: Scaling | None = None
    row_indices: np.ndarray | None = None  # int64. None selects every row.
    bounds: Bounds | None = None  # Requires `scaling`.
    feature_indices: np.ndarray | None = None  # Requires `scaling`. None selects every column.
    loss: CustomLoss | None = None  # Replaces the loss of the output activation.

    @property
    def row_count(self) -> int:
        return self.X.shape[0] if self.row_indices is None else len(self.row_indices)

    @property
    def is_memory_mapped(self) -> bool:
        return is_memory_mapped(self.X)

    def compute_total_weight(self) -> float:
        """Return the cost's divisor `m`: the sum of the active weights, or else the row count."""
        if self.weights is None:
            return float(self.row_count)
        return float(self.select_active_rows(self.weights).sum(dtype=np.float64))

    def select_active_rows(self, values: np.ndarray) -> np.ndarray:
        """Index `values`, which has an entry for every row of `X`, by the active rows."""
        return values if self.row_indices is None else values[self.row_indices]

    def cast_to(self, dtype: np.dtype) -> SampleView:
        """Return a view that is computed in `dtype`. `X` is not copied."""
        y, weights = self.y, self.weights
        if y is not None and y.dtype.kind == "f":
            y = y.astype(dtype, copy=False)
        if weights is not None:
            weights = weights.astype(dtype, copy=False)
        return self._replace(dtype=dtype, y=y, weights=weights)

    def select_rows(self, indices: np.ndarray) -> SampleView:
        """Return a view of the active rows at `indices`."""
        row_indices = indices if self.row_indices is None else self.row_indices[indices]
        return self._replace(row_indices=np.ascontiguousarray(row_indices, np.int64))

    def iterate_raw_blocks(
        self, item_count: int = BLOCK_ITEMS
    ) -> Iterator[tuple[slice | np.ndarray, np.ndarray]]:
        """Yield blocks of active rows: their indices in `X`, and their dense raw values."""
        block_rows = max(1, item_count // self.X.shape[1])
        for start in range(0, self.row_count, block_rows):
            span = slice(start, start + block_rows)
            rows = span if self.row_indices is None else self.row_indices[span]
            block = self.X[rows]
            yield rows, block.toarray() if is_sparse(block) else block

    def to_dense(self) -> np.ndarray:
        """Return the active rows as one array, untransformed."""
        blocks = [block for _, block in self.iterate_raw_blocks()]
        return np.concatenate(blocks or [np.empty((0, self.X.shape[1]))])

    def transform_block(self, block: np.ndarray) -> np.ndarray:
        """Transform dense rows of `X` into the network's inputs."""
        X = block if self.feature_indices is None else block[:, self.feature_indices]
        X = X if self.bounds is None else X.clip(*self.bounds)
        return X if self.scaling is None else self.scaling.transform(X)

    def materialize_rows(self) -> SampleView:
        """Return an equivalent view whose `X` is already gathered and transformed."""
        if self.row_indices is None and self.scaling is None:
            return self
        width = self.X.shape[1] if self.feature_indices is None else len(self.feature_indices)
        X, start = np.empty((self.row_count, width), self.dtype), 0
        for _, block in self.iterate_raw_blocks(CACHED_ITEMS * self.X.shape[1] // width):
            with np.errstate(over="ignore"):  # An infinite input makes the fit diverge.
                X[start : start + len(block)] = self.transform_block(block)
            start += len(block)
        y = None if self.y is None else self.select_active_rows(self.y)
        weights = None if self.weights is None else self.select_active_rows(self.weights)
        return SampleView(X, self.dtype, y, weights, loss=self.loss)

    def get_targets_and_weights(
        self, output_count: int, rows: slice | np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the target matrix and the weights of `rows` of `X`, or of the active rows."""
        if rows is None:
            rows = slice(None) if self.row_indices is None else self.row_indices
        row_count = len(range(self.X.shape[0])[rows] if isinstance(rows, slice) else rows)
        if self.y is None:
            Y = np.zeros((row_count, output_count))
        else:
            Y = self.y[rows] if self.y.ndim == 2 else self.y[rows, None] == np.arange(output_count)
        weights = np.ones(row_count) if self.weights is None else self.weights[rows]
        return np.asarray(Y, self.dtype), np.asarray(weights, self.dtype)

    def iterate_blocks(
        self, output_count: int, item_count: int = BLOCK_ITEMS
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield blocks of active rows as arrays of `dtype`: inputs, targets and weights."""
        for rows, block in self.iterate_raw_blocks(item_count):
            inputs = np.asarray(self.transform_block(block), self.dtype)
            yield inputs, *self.get_targets_and_weights(output_count, rows)


def is_sparse(X: object) -> TypeGuard[csr_array]:
    sparse = sys.modules.get("scipy.sparse")  # If it is not imported, no sparse matrix exists.
    return sparse is not None and sparse.issparse(X)


def is_memory_mapped(array: object) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)
