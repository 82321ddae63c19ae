"""Selection of the target column, when the user has not named it.

The target is the column that the format or its name declares to be one. Otherwise it is the last
column, or the first if only that holds classes. Contrary evidence raises `AmbiguousInputError`.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from enum import Enum, auto
from functools import cache
from itertools import takewhile

import numpy as np

from bpfast.arrays.labels import normalize_name
from bpfast.arrays.targets import is_class_like
from bpfast.errors import AmbiguousInputError
from bpfast.tables import cells
from bpfast.tables.categories import MISSING, encode_categories
from bpfast.tables.column_types import ColumnType
from bpfast.tables.numeric_values import get_numbers
from bpfast.tables.table import Table
from bpfast.tables.target_names import AMOUNT_NAME_PATTERN, NameRank, rank_target_name, split_name
from bpfast.tables.target_values import list_missing_labels

NUMBERED_TARGET_PATTERN = re.compile(r"(y|output) ?\d+$|(label|target) ?\w")
SPLIT_NAME_PATTERN = re.compile(
    r"(is |in )?(train(ing)?|test|valid(ation)?)( set)?|split|(sub)?set|k?fold"
)
SPLIT_VALUE_PATTERN = re.compile(r"train(ing)?|test(ing)?|val(id(ation)?)?|dev|holdout")
MAX_DISCRETE_VALUES = 32  # Integers with more distinct values are measurements.
MIN_WIDE_COLUMNS = 8  # This many inner columns show what a typical feature looks like.
MIN_IMAGE_COLUMNS = 63  # The inner columns of an 8x8 image with a label.
MIN_SERIES_LENGTH = 3


class Distribution(Enum):
    CONSTANT = auto()  # Or nearly so, like the corner pixel of an image.
    DISCRETE = auto()  # A few integers.
    CONTINUOUS = auto()
    STRINGS = auto()


def is_mostly_missing(table: Table, column: int, column_type: ColumnType) -> bool:
    if column_type is ColumnType.NUMERIC:
        return bool(np.isnan(get_numbers(table, column)).mean() > 0.5)
    categories = encode_categories(table, column, cells.MISSING_STRINGS - {"None"})
    return bool((categories.codes == MISSING).mean() > 0.5)


def select_target_columns(
    table: Table, columns: list[int], types: list[ColumnType], dropped: Mapping[int, str]
) -> list[int]:
    """Select among `columns`. `dropped` has the reason for each that is unusable as a feature."""
    if declared := [column for column in columns if column in table.declared.targets]:
        return declared
    return _TargetSearch(table, columns, types, dropped).select_targets()


class _TargetSearch:
    def __init__(
        self, table: Table, columns: list[int], types: list[ColumnType], dropped: Mapping[int, str]
    ) -> None:
        self.table, self.columns, self.types, self.dropped = table, columns, types, dropped
        self.usable = [column for column in columns if column not in dropped]
        self.names = {c: split_name(table.names[c]) if table.has_header else "" for c in columns}
        self.ranks = {column: rank_target_name(name) for column, name in self.names.items()}
        if "x" in self.names.values() and len(self.usable) > 2:  # "y" is then a coordinate.
            self.ranks |= {c: NameRank.NONE for c in columns[:-1] if self.names[c] == "y"}
        self.count_values = cache(self._count_values)

    def select_targets(self) -> list[int]:
        numbered = self._take_last_columns(
            lambda column: (
                self._is_numeric(column) and NUMBERED_TARGET_PATTERN.match(self.names[column])
            )
        )
        if len(numbered) > 1:
            return numbered
        best_rank = max(self.ranks.values())
        *rivals, choice = (column for column in self.columns if self.ranks[column] == best_rank)
        if best_rank < NameRank.LIKELY:
            if self.columns[-1] in self.dropped or len(self.usable) < 2:
                choice, rivals = self.columns[-1], []
            elif one_hot := self._find_one_hot_columns():
                if self.table.has_header or self._classify(self.usable[0]) is Distribution.STRINGS:
                    raise self._create_error("the last columns are one-hot", [one_hot])
                return one_hot
            else:
                choice, rivals = self._select_by_position()
        if objection := self._find_objection(choice, best_rank >= NameRank.LIKELY):
            hinted = [[column] for column in self._list_hinted_columns(NameRank.NONE)]
            reason = f"the label would be {self.table.describe_column(choice)}, but {objection}"
            raise self._create_error(reason, [[choice], *hinted])
        if rivals:
            options = sorted({choice, *rivals})
            names = " or ".join(map(self.table.describe_column, options[:6]))
            raise self._create_error(f"the label could be {names}", [[c] for c in options])
        self._reject_series(choice)
        return [choice]

    def _select_by_position(self) -> tuple[int, list[int]]:
        """Return the first or the last column, and any other columns that are as likely."""
        first, *inner, last = self.usable
        first_kind, last_kind, last_rank = (
            self._classify(first),
            self._classify(last),
            self.ranks[last],
        )
        inner_kinds = [self._classify(column) for column in inner[:: max(1, len(inner) // 16)]]
        is_wide = len(inner) >= MIN_WIDE_COLUMNS
        first_has_classes = first_kind in (Distribution.STRINGS, Distribution.DISCRETE)
        first_has_two_strings = first_kind is Distribution.STRINGS and self._has_two_values(first)
        if self.table.is_target_last or last_rank >= NameRank.POSSIBLE:
            return last, self._list_hinted_columns(max(last_rank, NameRank.HINT))
        if self._has_two_values(last):
            rivals = self._list_hinted_columns(NameRank.HINT)
            may_be_pixel = last_kind is Distribution.CONSTANT and len(inner) >= MIN_IMAGE_COLUMNS
            if (may_be_pixel and first_has_classes) or (first_has_two_strings and not last_rank):
                rivals.append(first)
            return last, rivals
        rivals = self._list_hinted_columns(last_rank)
        rivals_of_first = [column for column in rivals if column != first]
        last_is_typical = (
            last_kind is Distribution.CONTINUOUS
            or inner_kinds.count(last_kind) > len(inner_kinds) / 5
        )
        if first_has_classes and last_kind is Distribution.CONSTANT:
            is_clear = is_wide and Distribution.CONSTANT in inner_kinds
            return first, rivals_of_first if is_clear else [*rivals_of_first, last]
        first_is_named = self.ranks[first] >= NameRank.POSSIBLE
        if (
            first_has_classes
            and not last_rank
            and (first_kind not in inner_kinds or first_is_named)
        ):
            could_be_function = last_kind is Distribution.CONTINUOUS and len(inner) <= 1
            is_clear = is_wide or not (self.table.has_header or could_be_function)
            is_clear = is_clear and (last_is_typical or first_is_named)
            return first, rivals_of_first if is_clear else [*rivals_of_first, last]
        if last_kind is not Distribution.CONTINUOUS and last_is_typical and not last_rank:
            are_codes = first_kind is last_kind is Distribution.DISCRETE and len(inner) > 2
            if first_has_two_strings or (are_codes and not self.table.has_header):
                rivals.append(first)
            flags = [column for column in [first, *inner[:100]] if self._is_flag(column)]
            if len(flags) == 1:
                rivals += flags
        return last, rivals

    def _find_objection(self, column: int, is_named: bool) -> str | None:
        """Return the evidence against `column` that does not depend on the other columns."""
        if column in self.dropped:
            return f"it would be left out ({self.dropped[column]})"
        if is_named or self.table.is_target_last:
            return None
        values, counts = self.count_values(column)
        is_text = values.dtype.kind == "U"
        if SPLIT_NAME_PATTERN.fullmatch(self.names[column]) or (
            is_text and all(SPLIT_VALUE_PATTERN.fullmatch(value) for value in values)
        ):
            return "it seems to split the rows into sets"
        if counts.sum() < len(self.table) / 2:
            return "it is mostly empty"
        has_years = (
            not is_text and 1900 <= values[0] < values[-1] <= 2100 and not (values % 1).any()
        )
        if has_years or self.names[column] in ("year", "yr"):
            return "it seems to be a year"
        if self._classify(column) is Distribution.CONSTANT and len(values) > 2:
            return "it is nearly constant"
        return "it is constant" if len(values) == 1 < len(self.table) else None

    def _reject_series(self, choice: int) -> None:
        """Raise an error if the table ends in a series of like-named columns that rivals `choice`.

        A numbered series, such as a spectrum's wavelengths, is features, so its last column is an
        unlikely target. A series of flags with a common prefix may be the labels of each row.
        """
        last = self.usable[-1]
        if not self.table.has_header or (choice == last and self.ranks[last]):
            return
        stem = re.sub(r"[\d ]+", "", self.names[last])
        numbered = self._take_last_columns(lambda c: re.sub(r"[\d ]+", "", self.names[c]) == stem)
        prefix = self.names[last].partition(" ")[0] + " "
        flags = self._take_last_columns(
            lambda c: self.names[c].startswith(prefix) and self._is_flag(c)
        )
        first_name = self.names[self.usable[0]]
        if len(flags) > 1 and not first_name.startswith(prefix):
            # Among many flags, as in a bag of words, a name such as "target" may be just a word.
            has_flag_neighbours = choice != self.usable[0] and all(
                map(self._is_flag, self.usable[:20])
            )
            if choice == last or has_flag_neighbours:
                reason = f"the last {len(flags)} columns could each be a label"
                raise self._create_error(reason, [flags, [choice]])
        is_series = len(numbered) >= MIN_SERIES_LENGTH and choice == last
        if is_series and re.sub(r"[\d ]+", "", first_name) != stem:
            description = self.table.describe_column(last)
            reason = f"the label would be {description}, but it is one of a numbered series"
            others = [[column] for column in self.usable if column not in numbered]
            raise self._create_error(reason, [*others[:6], [last]])

    def _list_hinted_columns(self, min_rank: NameRank) -> list[int]:
        """Return the columns whose name ranks above `min_rank`, and whose values fit that name."""

        def is_plausible(column: int) -> bool:
            is_amount = re.search(AMOUNT_NAME_PATTERN, self.names[column]) is not None
            return is_amount == (self._classify(column) is Distribution.CONTINUOUS)

        return [
            column
            for column in self.usable
            if self.ranks[column] > min_rank
            and (self.ranks[column] > NameRank.HINT or is_plausible(column))
        ]

    def _count_values(self, column: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the sorted distinct values, and the count of each."""
        if self._is_numeric(column):
            values = get_numbers(self.table, column)
            return np.unique(values[~np.isnan(values)], return_counts=True)
        levels, codes = encode_categories(
            self.table, column, list_missing_labels(self.table, column)
        )
        keys, inverse = np.unique(
            np.array([*map(normalize_name, levels)], str), return_inverse=True
        )
        return keys, np.bincount(inverse[codes[codes != MISSING]])

    def _classify(self, column: int) -> Distribution:
        if not self._is_numeric(column) or column in self.table.declared.boolean:
            return Distribution.STRINGS
        values, counts = self.count_values(column)
        if counts.max(initial=1) > (0.98 if len(values) == 2 else 0.9) * counts.sum():
            return Distribution.CONSTANT
        if (values != values.round()).any():
            return Distribution.CONTINUOUS
        has_few_values = len(values) <= min(MAX_DISCRETE_VALUES, counts.sum() / 2)
        if has_few_values or is_class_like(values.repeat(counts)):
            return Distribution.DISCRETE
        return Distribution.CONTINUOUS

    def _is_numeric(self, column: int) -> bool:
        return self.types[column] is ColumnType.NUMERIC

    def _has_two_values(self, column: int) -> bool:
        return len(self.count_values(column)[0]) == 2

    def _is_flag(self, column: int) -> bool:
        flags = [0, 1], ["0", "1"], ["no", "yes"], ["false", "true"]
        return self._has_two_values(column) and self.count_values(column)[0].tolist() in flags

    def _take_last_columns(self, predicate: Callable[[int], object]) -> list[int]:
        """Return the longest run of last columns that satisfy `predicate`, except column 0."""
        return sorted(takewhile(predicate, self.usable[:0:-1]))

    def _find_one_hot_columns(self) -> list[int]:
        """Return the last columns, if each row has a 1 in exactly one of them."""
        row_sums = np.zeros(len(self.table))

        def accumulate_flag(column: int) -> bool:
            if row_sums.all() or not (self._is_numeric(column) and self._is_flag(column)):
                return False
            row_sums[:] += get_numbers(self.table, column)
            return bool(row_sums.max() == 1)

        columns = self._take_last_columns(accumulate_flag)
        return columns if len(self.table) >= 10 and (row_sums == 1).all() else []

    def _create_error(self, reason: str, likeliest: list[list[int]]) -> AmbiguousInputError:
        """Offer `likeliest`, then the columns at both ends, then every other usable column."""
        table, choices = self.table, {}
        others = *self.usable[-2:][::-1], *self.usable
        for columns in *likeliest, *([column] for column in others):
            value = ",".join(table.names[column] or str(column) for column in columns)
            choices[value] = ", ".join(map(table.describe_column, columns))
        return AmbiguousInputError(f"in {table.source}, {reason}", "target", choices)
