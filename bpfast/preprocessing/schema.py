"""`Schema`: the fitted columns of a table. A model keeps it, to encode later tables alike."""

from __future__ import annotations

from itertools import accumulate
from typing import NamedTuple

import numpy as np

from bpfast.preprocessing.columns import Column, NumericColumn, deserialize_column
from bpfast.tables.cells import parse_numeric_sentinels


class Schema(NamedTuple):
    inputs: tuple[Column, ...]  # The feature columns.
    targets: tuple[str, ...]
    order: tuple[str, ...]  # Every column of the training table, used or not.
    has_header: bool  # Without one, a column's name is its index.
    sentinels: tuple[str, ...] = ()  # The user's codes for a missing value.
    numeric_targets: tuple[NumericColumn, ...] = ()  # They record how the targets were written.

    @property
    def width(self) -> int:
        """The number of features, after one-hot encoding."""
        return sum(column.width for column in self.inputs)

    @property
    def column_names(self) -> list[str]:
        return [column.name for column in self.inputs]

    @property
    def categories(self) -> set[str]:
        return {category for column in self.inputs for category in column.categories or ()}

    @property
    def input_names(self) -> list[str]:
        """The name of each feature."""
        return [name for column in self.inputs for name in column.feature_names]

    @property
    def fill_values(self) -> np.ndarray:
        """The value that replaces NaN in each feature."""
        fills = [
            column.fill if isinstance(column, NumericColumn) else 0.0 for column in self.inputs
        ]
        return np.repeat(fills, [column.width for column in self.inputs])

    @property
    def is_numeric(self) -> np.ndarray:
        """Whether each feature is a number, as opposed to a category's indicator."""
        flags = [isinstance(column, NumericColumn) for column in self.inputs]
        return np.repeat(flags, [column.width for column in self.inputs])

    @property
    def sentinel_rows(self) -> list[np.ndarray]:
        """For each numeric sentinel, its value in each feature. An indicator has NaN there."""
        numbers = parse_numeric_sentinels(self.sentinels)
        return [np.where(self.is_numeric, number, np.nan) for number in numbers]

    def to_dict(self) -> dict:
        return {
            "inputs": [column.to_dict() for column in self.inputs],
            "targets": self.targets,
            "order": self.order,
            "named": self.has_header,
            "missing": self.sentinels,
            "numeric_targets": [column.to_dict() for column in self.numeric_targets],
        }

    @classmethod
    def from_dict(cls, fields: dict) -> Schema:
        return cls(
            inputs=tuple(map(deserialize_column, fields["inputs"])),
            targets=tuple(fields["targets"]),
            order=tuple(fields["order"]),
            has_header=fields["named"],
            sentinels=tuple(fields["missing"]),
            numeric_targets=tuple(map(NumericColumn.from_dict, fields["numeric_targets"])),
        )


def map_columns_to_features(schema: Schema | None, width: int) -> dict[str, slice]:
    """Return the features of each source column. Without a schema, columns are numbered."""
    if schema is None:
        return {str(index): slice(index, index + 1) for index in range(width)}
    ends = accumulate(column.width for column in schema.inputs)
    pairs = zip(schema.inputs, ends, strict=True)
    return {column.name: slice(end - column.width, end) for column, end in pairs}
