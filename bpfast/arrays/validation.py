"""Validation of the arrays that users pass, and their conversion to a `SampleView`."""

from __future__ import annotations

from numbers import Real
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from bpfast.arrays.samples import (
    FLOAT_DTYPES,
    KERNEL_DTYPES,
    Inputs,
    SampleView,
    is_memory_mapped,
    is_sparse,
)
from bpfast.errors import InputError, format_option
from bpfast.network import Network, Output
from bpfast.system.limits import SpillingAllocator

if TYPE_CHECKING:
    from scipy.sparse import csr_array, sparray


def to_numeric_array(values: ArrayLike, name: str) -> np.ndarray:
    """Return `values` as an array of real numbers, without a copy if it is one already."""
    try:
        if np.ma.is_masked(values):
            raise ValueError("some are masked")
        array = np.asarray(values)
        if array.dtype.kind == "O":
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{name} must hold numbers alone, in rows of one length: {error}"
        ) from None
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold real numbers, not {array.dtype}")
    return array


def create_sample_view(X: Inputs, dtype: DTypeLike | None = None) -> SampleView:
    """Convert `X` to a form that kernels read, with at most one copy. Values are not checked."""
    X = _to_canonical_csr(X) if is_sparse(X) else to_numeric_array(X, "X")
    if 0 in X.shape:
        raise InputError(f"X has no {'features' if X.shape[0] else 'examples'}: shape {X.shape}")
    if X.ndim != 2:
        raise InputError(
            f"X must have a row for each example, but its shape is {X.shape}. "
            "One example is X.reshape(1, -1), and one feature is X.reshape(-1, 1)"
        )
    precision = resolve_dtype(dtype, X.dtype)
    storage_dtype = X.dtype if X.dtype in KERNEL_DTYPES else precision
    if is_sparse(X):
        return SampleView(X.astype(storage_dtype, copy=False), precision)
    if not (X.dtype == storage_dtype and X.flags.c_contiguous and X.flags.aligned):
        allocate = SpillingAllocator().allocate_array if is_memory_mapped(X) else np.empty
        copy = allocate(X.shape, storage_dtype)
        with np.errstate(over="ignore"):  # `require_finite` reports an overflow with its index.
            copy[:] = X
        X = copy
    return SampleView(X, precision)


def _to_canonical_csr(X: sparray) -> csr_array:
    from scipy.sparse import csr_array

    if X.dtype.kind not in "biuf":
        raise InputError(f"X must hold real numbers, not {X.dtype}")
    try:
        if hasattr(X, "check_format"):  # SciPy's conversions trust the indices.
            X.check_format(full_check=True)
        elif X.format == "coo":
            X = type(X)((X.data, X.coords), X.shape)
        is_canonical = X.format == "csr" and X.has_canonical_format
        X = csr_array(X)
        if not (is_canonical or X.has_canonical_format):  # Kernels assume no duplicate entries.
            X = X.copy()
            X.sum_duplicates()
    except ValueError as error:
        raise InputError(f"X is not a valid sparse matrix: {error}") from None
    return X


def resolve_dtype(dtype: DTypeLike | None, data_dtype: np.dtype) -> np.dtype:
    """Return the precision to compute in: `dtype`, or by default float32 for float32 data alone."""
    if dtype is None:
        return np.dtype(np.float32 if data_dtype == np.float32 else np.float64)
    for supported in FLOAT_DTYPES:
        if dtype in (supported, supported.name, supported.type):
            return supported
    raise InputError(f"{format_option('dtype')} must be float64 or float32, not {dtype!r}")


def require_finite(samples: SampleView) -> None:
    """Raise an error that locates the first NaN or infinity in the active rows."""
    values = np.asarray(samples.X.data if is_sparse(samples.X) else samples.X)
    with np.errstate(all="ignore"):
        if values.dtype.kind != "f" or np.isfinite(np.einsum("i->", values.ravel("K"))):
            return
    for rows, block in samples.iterate_raw_blocks():
        if not (is_finite := np.isfinite(block)).all():
            row, column = np.argwhere(~is_finite)[0]
            row_index = rows.start + row if isinstance(rows, slice) else rows[row]
            raise InputError(
                f"X holds {block[row, column]} at example {row_index}, input {column}. "
                "Impute or remove the values that are NaN or infinite"
            )


def require_feature_count(expected_count: int, samples: SampleView) -> None:
    if samples.X.shape[1] != expected_count:
        raise InputError(
            f"the network takes {expected_count} inputs, but each example has {samples.X.shape[1]}"
        )


def validate_sample_weight(sample_weight: ArrayLike | None, row_count: int) -> np.ndarray | None:
    if sample_weight is None:
        return None
    weights = to_numeric_array(sample_weight, "sample_weight")
    if weights.shape != (row_count,):
        raise InputError(
            f"sample_weight must have one number for each of the {row_count} examples, "
            f"but its shape is {weights.shape}"
        )
    if not (np.isfinite(weights).all() and weights.min() >= 0):
        raise InputError("sample_weight must be finite, and not negative")
    return weights


def validate_total_weight(total_weight: float) -> float:
    if not total_weight > 0:
        raise InputError("every sample weight is zero: at least one must be a non-zero number")
    return total_weight


def attach_weights(samples: SampleView, sample_weight: ArrayLike | None) -> SampleView:
    weights = validate_sample_weight(sample_weight, samples.X.shape[0])
    return samples if weights is None else samples._replace(weights=weights.astype(samples.dtype))


def validate_y(y: Inputs) -> np.ndarray:
    """Return `y` as an array of labels or numbers, flattened if it has one column."""
    if np.ma.is_masked(y):
        row = np.argwhere(np.ma.asarray(y).mask)[0, 0]
        raise InputError(f"y is masked at example {row}. Impute or remove it")
    try:
        array = np.asarray(y.toarray() if is_sparse(y) else y)
    except ValueError:
        raise InputError("y's rows differ in length") from None
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.shape[:1] == (0,):
        raise InputError("y has no examples")
    if array.ndim not in (1, 2) or array.size == 0:
        raise InputError(f"y must have a label or a row for each example, not shape {array.shape}")
    if array.dtype.kind in "OT":
        items = array.ravel().tolist()
        if is_categorical(
            y
        ):  # Its categories may be any objects, such as `pandas.cut`'s intervals.
            items = [item if isinstance(item, Real) else str(item) for item in items]
        scalar_types = str | bytes | int | float | np.number | np.bool_
        for index, item in enumerate(items):
            if not isinstance(item, scalar_types) or item != item:
                row = index * len(array) // array.size
                raise InputError(f"y is {item} at example {row}. Impute or remove it")
        array = np.array(items).reshape(array.shape)
    if array.dtype.kind == "S":
        array = np.char.decode(array)
    if array.dtype.kind not in "biufU":
        raise InputError(f"y must hold numbers or text, not {array.dtype}")
    if array.dtype.kind == "f":
        _require_finite_targets(array)
    return array


def is_categorical(column: object) -> bool:
    """Return whether `column` has pandas' categorical dtype."""
    return str(getattr(column, "dtype", "")) == "category"


def _require_finite_targets(y: np.ndarray) -> None:
    if not np.isfinite([y.min(), y.max()]).all():
        row = np.argwhere(~np.isfinite(y))[0, 0]
        raise InputError(f"y is NaN or infinite at example {row}. Impute or remove it")


def attach_targets(samples: SampleView, y: np.ndarray, network: Network) -> SampleView:
    """Attach `y`, which is class indices or a matrix with a column for each output."""
    output_count, output = network.sizes[-1], network.output_activation
    require_target_count(samples.X.shape[0], y)
    if y.ndim == 1:
        if y.min() < 0 or y.max() >= output_count:
            raise InputError(f"y has {y.max() + 1} classes, but the network {output_count} outputs")
        return samples._replace(y=np.ascontiguousarray(y, np.int32))
    if y.shape[1:] != (output_count,):
        raise InputError(f"the network has {output_count} outputs, but y's shape is {y.shape}")
    with np.errstate(over="ignore"):
        y = np.ascontiguousarray(y, samples.dtype)
    _require_finite_targets(y)
    if samples.loss is None:  # A custom loss takes any targets.
        require_targets_in_range(y, output)
    return samples._replace(y=y)


def require_target_count(row_count: int, y: np.ndarray) -> None:
    if len(y) != row_count:
        raise InputError(f"X has {row_count} examples, but y has {len(y)}")


def require_targets_in_range(y: np.ndarray, output: Output) -> None:
    if output is not Output.IDENTITY and (low := y.min()) < 0:
        raise InputError(f"{output.name.lower()} outputs need targets of 0 or more, not {low:g}")
    if output is Output.SIGMOID and (high := y.max()) > 1:
        raise InputError(f"sigmoid outputs need targets from 0 to 1, not {high:g}")
    if output is Output.SOFTMAX and np.abs(y.sum(axis=1) - 1).max() > 1e-5:
        raise InputError("softmax outputs need targets whose rows sum to 1")
