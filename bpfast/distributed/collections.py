"""Dask arrays and data frames, as partitions of whole rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias

import dask
import dask.array as da
import numpy as np

from bpfast.distributed.dask_partitions import DaskPartitions, call_single_threaded
from bpfast.distributed.partitions import Result, is_dask
from bpfast.errors import InputError

if TYPE_CHECKING:
    from dask.dataframe import DataFrame
    from dask.delayed import Delayed
    from distributed import Client

    Collection: TypeAlias = da.Array | DataFrame


def partition_collections(
    client: Client,
    create_partition: Callable[..., Result | None],
    X: Collection,
    others: Sequence[Collection | np.ndarray | None],
) -> DaskPartitions[Result]:
    """Call `create_partition` on each block of `X`, with the same rows of each of `others`."""
    X_blocks = _split_rows(X, X)
    columns: list[Sequence] = [X_blocks]
    for values in others:
        if values is None:
            columns.append([None] * len(X_blocks))
            continue
        blocks = _split_rows(values if is_dask(values) else da.from_array(values, chunks=-1), X)
        if len(blocks) != len(X_blocks):
            raise InputError("X and y must be cut into the same partitions")
        if is_dask(values) and _list_shuffles(blocks[0]) != _list_shuffles(X_blocks[0]):
            raise InputError(
                "X and y come from different shuffles, so their rows may not correspond. Give one "
                "Dask data frame with target=, or persist the frame first"
            )
        columns.append(blocks)
    tasks = [dask.delayed(create_partition)(*row) for row in zip(*columns, strict=True)]
    return DaskPartitions.from_delayed(client, tasks)


def _list_shuffles(block: Delayed) -> set[str]:
    """Return the shuffles behind `block` that leave rows in their order of arrival."""
    keys = [str(key) for key in block.__dask_graph__()]
    is_rechunked = any("rechunk-transfer" in key for key in keys)
    return set() if is_rechunked else {key for key in keys if "barrier" in key}


def _split_rows(values: Collection, X: Collection) -> list[Delayed]:
    """Return blocks of whole rows of `values`, cut at the same rows as `X`."""
    if not hasattr(values, "chunks"):
        # Optimised separately, X and y could be cut differently, or be shuffled once each.
        return values.to_delayed(optimize_graph=False)
    if values is not X:
        lengths = X.chunks[0] if hasattr(X, "chunks") else tuple(X.map_partitions(len).compute())
        if not np.isnan([*lengths, values.shape[0]]).any():
            if sum(lengths) != values.shape[0]:
                raise InputError(f"X has {sum(lengths)} examples, but y has {values.shape[0]}")
            values = values.rechunk({0: lengths})
    return list(values.rechunk(dict.fromkeys(range(1, values.ndim), -1)).to_delayed().ravel())


def map_rows(
    function: Callable[[np.ndarray], np.ndarray], X: Collection, example_result: np.ndarray
) -> da.Array:
    """Return a lazy array of `function` applied to each block of rows of `X`."""
    blocks, empty, shared_function = _split_rows(X, X), example_result[:0], dask.delayed(function)
    lengths = X.chunks[0] if hasattr(X, "chunks") else [np.nan] * len(blocks)
    results = []
    for block, length in zip(blocks, lengths, strict=True):
        task = dask.delayed(_apply_to_block)(shared_function, block, empty)
        results.append(da.from_delayed(task, (length, *empty.shape[1:]), meta=empty))
    return da.concatenate(results)


def _apply_to_block(
    function: Callable[[np.ndarray], np.ndarray], block: np.ndarray, empty: np.ndarray
) -> np.ndarray:
    return call_single_threaded(function, block) if block.shape[0] else empty
