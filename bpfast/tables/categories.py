"""A column's cells as categories."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from bpfast.arrays.labels import normalize_label, normalize_name
from bpfast.diagnostics import Diagnostics
from bpfast.tables import cells
from bpfast.tables.table import Table

MISSING = -1


class Categories(NamedTuple):
    levels: list[str]  # Sorted.
    codes: np.ndarray  # The index in `levels` of each row's value, or MISSING.

    def count_levels(self) -> Counter[str]:
        counts = np.bincount(self.codes[self.codes != MISSING], minlength=len(self.levels))
        return Counter(dict(zip(self.levels, counts.tolist(), strict=True)))


def get_missing_strings(table: Table, column: int) -> frozenset[str]:
    """A declared category is never missing, even if it is spelled "NA"."""
    return frozenset({""}) if column in table.declared.categorical else cells.MISSING_STRINGS


def encode_categories(table: Table, column: int, missing_strings: Collection[str]) -> Categories:
    dictionary = table.get_dictionary(column)
    strings = [cells.clean_text(text) for text in dictionary.values.to_pylist()]
    sentinels = {f"{number:.15g}" for number in cells.parse_numeric_sentinels(table.sentinels)}
    levels = sorted(
        text
        for text in set(strings)
        if text not in missing_strings and not (sentinels and normalize_label(text) in sentinels)
    )
    indices = {level: index for index, level in enumerate(levels)}
    codes = np.array([indices.get(text, MISSING) for text in strings], np.int32)
    return Categories(levels, codes[dictionary.indices])


def find_typos(
    level_counts: Mapping[str, int], column_description: str, diagnostics: Diagnostics
) -> dict[str, str]:
    """Map each rare variant of a common level, such as "Yes." of "yes", to that level."""
    most_common: dict[str, str] = {}
    corrections = {}
    for level, count in Counter(level_counts).most_common():
        common = most_common.setdefault(normalize_name(level), level)
        is_rare = count <= max(2, level_counts[common] / 20) < level_counts[common] / 2
        if is_rare and len(level) > 1 and not {level, common} & cells.MISSING_STRINGS:
            corrections[level] = common
    subjects = [
        f"{typo!r} as {level!r} in {column_description}" for typo, level in corrections.items()
    ]
    diagnostics.add("Read {some}.", subjects, len(subjects))
    return corrections
