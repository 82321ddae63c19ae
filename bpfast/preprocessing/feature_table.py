"""`FeatureTable`: a table bound to a schema. It is the only route from columns to a matrix."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from bpfast.arrays.samples import CACHED_ITEMS
from bpfast.preprocessing.columns import CategoricalColumn, NumericColumn
from bpfast.preprocessing.schema import Schema
from bpfast.system.limits import SpillingAllocator
from bpfast.tables.table import Table
from bpfast.tables.target_values import require_not_infinite


class _Run(NamedTuple):
    """Adjacent columns of the blocks that become adjacent features."""

    block_index: int
    feature_index: int
    length: int


IMPUTATION_NOTE = "Filled {n} missing value{s} with the training data's mean, in {some}."


class FeatureTable:
    """The constructor validates the columns and adds notes to `table.diagnostics`.

    `column_indices` has the index in `table` of each of `schema.inputs`.
    """

    def __init__(
        self, table: Table, column_indices: Sequence[int], schema: Schema, is_training: bool = False
    ) -> None:
        self.table, self.schema, self.is_training = table, schema, is_training
        self.shape = len(table), schema.width
        self._stored: list[tuple[int, int]] = []  # A block index and a feature index.
        self._parsed: dict[int, np.ndarray] = {}  # Numeric values, by feature index.
        self._coded: dict[range, np.ndarray] = {}  # Category indices, by feature indices.
        self._has_missing_values = False
        is_block_finite = _find_finite_columns(table.blocks)
        feature_index = 0
        for index, column in zip(column_indices, schema.inputs, strict=True):
            if isinstance(column, CategoricalColumn):
                features = range(feature_index, feature_index + column.width)
                self._coded[features] = column.encode_indices(table, index)
            elif index in table.block_indices and column.unit != "%":
                self._stored.append((table.block_indices[index], feature_index))
                if not is_block_finite[table.block_indices[index]]:
                    self._check_values(column, index, table.get_stored_numbers(index))
            else:
                values = self._parsed[feature_index] = column.parse_values(
                    table, index, is_training
                )
                self._check_values(column, index, values)
            feature_index += column.width

    def _check_values(self, column: NumericColumn, index: int, values: np.ndarray) -> None:
        require_not_infinite(self.table, index, values)
        missing_count = int(np.isnan(values).sum())
        self._has_missing_values |= missing_count > 0
        template = IMPUTATION_NOTE
        if not column.low <= column.fill <= column.high:
            template = f"Read {{n}} missing value{{s}} as {column.fill:g}, in {{some}}."
        self.table.diagnostics.add(template, [self.table.describe_column(index)], missing_count)

    def build_matrix(self) -> np.ndarray:
        runs, width, blocks = self._list_runs(), self.shape[1], self.table.blocks
        is_unchanged = runs == [_Run(0, 0, width)] and not self._has_missing_values
        if is_unchanged and blocks[0].shape == self.shape:
            return blocks[0]
        X, start = SpillingAllocator().allocate_array(self.shape), 0
        fill_values, piece_rows = self.schema.fill_values, max(1, CACHED_ITEMS // width)
        for block in blocks:
            for offset in range(0, len(block), piece_rows):
                source = block[offset : offset + piece_rows]
                rows = slice(start, start + len(source))
                piece, start = X[rows], rows.stop
                for block_index, feature_index, length in runs:
                    values = source[:, block_index : block_index + length]
                    piece[:, feature_index : feature_index + length] = values
                for feature_index, values in self._parsed.items():
                    piece[:, feature_index] = values[rows]
                for features, indices in self._coded.items():
                    is_set = indices[rows, None] == np.arange(len(features))
                    piece[:, features.start : features.stop] = is_set
                if self._has_missing_values:
                    np.copyto(piece, fill_values, where=np.isnan(piece))
        return X

    def _list_runs(self) -> list[_Run]:
        """Copying a run is many times faster than copying each strided column."""

        def compute_offsets(item: tuple[int, tuple[int, int]]) -> tuple[int, int]:
            position, (block_index, feature_index) = item
            return block_index - position, feature_index - position

        groups = (list(group) for _, group in groupby(enumerate(self._stored), compute_offsets))
        return [_Run(*group[0][1], len(group)) for group in groups]


def _find_finite_columns(blocks: list[np.ndarray]) -> np.ndarray:
    """A sum is the quickest test. An overflow only costs a second look at the column."""
    with np.errstate(all="ignore"):
        return np.isfinite(np.sum([np.einsum("ij->j", block) for block in blocks], axis=0))
