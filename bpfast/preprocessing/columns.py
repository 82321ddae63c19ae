"""The types of feature column. Each has methods to fit, merge, encode and serialize."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np

from bpfast.arrays.labels import UNKNOWN, match_strings, normalize_label
from bpfast.arrays.moments import Moments, compute_moments, compute_sigma_clipped_moments
from bpfast.arrays.samples import CACHED_ITEMS, Bounds
from bpfast.diagnostics import Diagnostics
from bpfast.tables import cells
from bpfast.tables.categories import MISSING, encode_categories, find_typos, get_missing_strings
from bpfast.tables.column_types import ColumnType
from bpfast.tables.numeric_values import (
    NumberFormat,
    create_not_a_number_error,
    infer_number_format,
    parse_numeric_column,
)
from bpfast.tables.table import Table


def is_frequently_missing(missing_count: int, row_count: int) -> bool:
    """Return whether enough values are missing for a network to learn what that means."""
    return missing_count >= max(3, row_count / 200)


@dataclass(frozen=True)
class NumericColumn:
    """One feature. A missing value becomes `fill`."""

    name: str
    unit: str = ""
    decimal: str | None = None
    placeholders: tuple[str, ...] = ()
    fill: float = 0.0
    count: int = 0  # How many training values were present.
    low: float = 0.0
    high: float = 0.0

    width: ClassVar[int] = 1
    categories: ClassVar[None] = None

    @property
    def feature_names(self) -> list[str]:
        return [self.name]

    @property
    def magnitudes(self) -> tuple[float, float]:
        """The range of the absolute values in training."""
        return max(self.low, -self.high, 0), max(self.high, -self.low)

    @property
    def number_format(self) -> NumberFormat:
        """The format of later data, in which the training range resolves ambiguous cells."""
        return NumberFormat(self.unit, self.decimal, self.placeholders, self.magnitudes)

    def parse_values(self, table: Table, column: int, is_training: bool) -> np.ndarray:
        """Return the values, with NaN where one is missing, and note the irregular cells."""
        number_format = NumberFormat(self.unit, self.decimal) if is_training else self.number_format
        parsed = parse_numeric_column(table, column, number_format)
        if not is_training and np.isnan(parsed.values).mean() >= 0.5:
            for text, row in parsed.placeholders.items():  # It may be the wrong column.
                if text not in self.placeholders:
                    raise create_not_a_number_error(table, row, column, text)
        for template, rows in (
            ("Read as missing values: {some}.", parsed.placeholders),
            ("Read as the numbers in them: {some}.", parsed.qualified),
        ):
            description = table.describe_column(column)
            subjects = [
                f"{text!r} in {description} ({table.describe_row(rows[text])})" for text in rows
            ]
            table.diagnostics.add(template, subjects, len(subjects))
        return parsed.values

    def fit(self, table: Table, column: int) -> NumericColumn:
        parsed = parse_numeric_column(table, column, NumberFormat(self.unit, self.decimal))
        (fitted,) = fit_numeric_columns([self], [parsed.values[:, None]], [0])
        return replace(fitted, placeholders=tuple(sorted(parsed.placeholders)))

    def merge(self, other: NumericColumn) -> NumericColumn:
        if not (self.count and other.count):
            merged = self if self.count else other
        else:
            count = self.count + other.count
            fill = self.fill + (other.fill - self.fill) * (other.count / count)
            low, high = min(self.low, other.low), max(self.high, other.high)
            merged = replace(self, fill=fill, count=count, low=low, high=high)
        return replace(
            merged, placeholders=tuple(sorted({*self.placeholders, *other.placeholders}))
        )

    def finalize(self, row_count: int, diagnostics: Diagnostics) -> NumericColumn:
        """Move `fill` off the observed values, or a missing value would be indistinguishable."""
        if 0 < self.count < row_count and self.low == self.high:
            return replace(self, fill=0.0 if self.low else 1.0)
        # A mean with few digits is likely to be an observed value too.
        is_round = abs(self.fill - round(self.fill, 2)) < 1e-9 * (self.high - self.low)
        if is_round and is_frequently_missing(row_count - self.count, row_count):
            return replace(self, fill=self.fill + (self.high - self.low) / 997)
        return self

    def decode(self, features: np.ndarray) -> float:
        return features.item()

    def to_dict(self) -> dict:
        return {
            "name": self.name,
            "categories": None,
            "fill": self.fill,
            "known": self.count,
            "unit": self.unit,
            "decimal": self.decimal,
            "placeholders": self.placeholders,
            "low": self.low,
            "high": self.high,
        }

    @classmethod
    def from_dict(cls, fields: dict) -> NumericColumn:
        return cls(
            name=fields["name"],
            unit=fields["unit"],
            decimal=fields["decimal"],
            placeholders=tuple(fields["placeholders"]),
            fill=float(fields["fill"]),
            count=fields["known"],
            low=float(fields["low"]),
            high=float(fields["high"]),
        )


def fit_numeric_columns(
    columns: Sequence[NumericColumn], blocks: list[np.ndarray], block_indices: Sequence[int]
) -> list[NumericColumn]:
    """Fit many columns in one pass over row-major `blocks`. Outliers do not affect `fill`."""

    def iterate_pieces() -> Iterator[tuple[np.ndarray, None]]:
        row_count = max(1, CACHED_ITEMS // blocks[0].shape[1])
        for block in blocks:
            for start in range(0, len(block), row_count):
                yield block[start : start + row_count], None

    def compute_within(bounds: Bounds | None) -> Moments:
        return compute_moments(iterate_pieces(), bounds)

    moments = compute_within(None)
    fills = compute_sigma_clipped_moments(moments, compute_within).mean.tolist()
    counts = moments.weight.astype(int).tolist()
    lows, highs = np.nan_to_num([moments.low, moments.high]).tolist()
    return [
        replace(column, fill=fills[index], count=counts[index], low=lows[index], high=highs[index])
        for column, index in zip(columns, block_indices, strict=True)
    ]


@dataclass(frozen=True)
class CategoricalColumn:
    """A feature of 0 or 1 for each category. A missing or unseen value is all zeros."""

    name: str
    categories: tuple[str, ...] = ()
    level_counts: Counter[str] = field(
        default_factory=Counter, compare=False
    )  # Only while fitting.

    @property
    def width(self) -> int:
        return len(self.categories)

    @property
    def feature_names(self) -> list[str]:
        return [f"{self.name}={category}" for category in self.categories]

    def encode_indices(self, table: Table, column: int) -> np.ndarray:
        """Return each row's index into `categories`, or UNKNOWN, and note the unknown rows."""
        missing_strings = cells.MISSING_STRINGS - set(self.categories)
        levels, codes = encode_categories(table, column, missing_strings)
        # A category such as "None" is read as missing by pandas, and by a model of format 1.
        missing_categories = (
            i for i, text in enumerate(self.categories) if text in cells.MISSING_STRINGS
        )
        missing_index = (
            UNKNOWN if column in table.declared.categorical else next(missing_categories, UNKNOWN)
        )
        indices = np.append(match_strings(levels, self.categories), missing_index)[codes]
        description, is_unknown = table.describe_column(column), indices == UNKNOWN
        unseen_codes = codes[is_unknown & (codes != MISSING)]
        table.diagnostics.add(
            "{n} cell{s} had no category, and got all zeros, in {some}.",
            [description],
            np.count_nonzero(is_unknown) - len(unseen_codes),
        )
        table.diagnostics.add(
            "{n} cell{s} got all zeros for a category not seen in training, such as {some}.",
            [f"{levels[code]!r} in {description}" for code in unseen_codes[:1]],
            len(unseen_codes),
        )
        return indices.astype(np.int32)

    def fit(self, table: Table, column: int) -> CategoricalColumn:
        categories = encode_categories(table, column, get_missing_strings(table, column))
        return CategoricalColumn(self.name, level_counts=categories.count_levels())

    def merge(self, other: CategoricalColumn) -> CategoricalColumn:
        return CategoricalColumn(self.name, level_counts=self.level_counts + other.level_counts)

    def finalize(self, row_count: int, diagnostics: Diagnostics) -> CategoricalColumn:
        typos = find_typos(self.level_counts, f"column {self.name!r}", diagnostics)
        return CategoricalColumn(self.name, tuple(sorted(self.level_counts.keys() - typos.keys())))

    def decode(self, features: np.ndarray) -> str:
        return self.categories[features.argmax()] if features.any() else ""

    def to_dict(self) -> dict:
        return {"name": self.name, "categories": self.categories}

    @classmethod
    def from_dict(cls, fields: dict) -> CategoricalColumn:
        return cls(fields["name"], tuple(fields["categories"]))


Column = NumericColumn | CategoricalColumn


def create_column(table: Table, column: int, column_type: ColumnType) -> Column:
    """Return an unfitted column. A boolean is one numeric feature, however it is spelled."""
    name = table.names[column]
    if column_type is ColumnType.CATEGORICAL:
        levels = encode_categories(table, column, get_missing_strings(table, column)).levels
        keys = {level.lower() for level in levels}
        if not (keys <= {"true", "false"} or set(map(normalize_label, levels)) <= {"0", "1"}):
            return CategoricalColumn(name)
    number_format = infer_number_format(table, column)
    return NumericColumn(name, number_format.unit, number_format.decimal)


def deserialize_column(fields: dict) -> Column:
    column_class = NumericColumn if fields["categories"] is None else CategoricalColumn
    return column_class.from_dict(fields)


def fit_columns(table: Table, indices: Sequence[int], columns: Sequence[Column]) -> list[Column]:
    """Fit each of `columns` to the column of `table` at the same position in `indices`."""
    pairs = list(zip(indices, columns, strict=True))
    stored = {i: c for i, c in pairs if isinstance(c, NumericColumn) and i in table.block_indices}
    if stored:
        block_indices = [table.block_indices[index] for index in stored]
        fitted = fit_numeric_columns(list(stored.values()), table.blocks, block_indices)
        stored = dict(zip(stored, fitted, strict=True))
    return [stored.get(index) or column.fit(table, index) for index, column in pairs]
