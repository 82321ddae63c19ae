"""Recognition of a header that consists of numbers, such as 0, 1, 2 or 2021, 2022."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import pairwise

from bpfast.errors import AmbiguousInputError
from bpfast.tables import cells
from bpfast.text import join_truncated


def is_numbered_header(source: str, row: Sequence[str], body: Sequence[Sequence[str]]) -> bool:
    """Such a header is evenly spaced, unlike the rows of `body`. An unclear case is an error."""
    columns = [column for column, cell in enumerate(row) if re.fullmatch(r"\d+(\.\d+)?", cell)]
    if len(columns) < max(2, len(row) - 2):
        return False

    def list_steps(values: Sequence[str]) -> set[float]:
        try:
            return {round(float(values[b]) - float(values[a]), 6) for a, b in pairwise(columns)}
        except (ValueError, IndexError):
            return set()

    def is_evenly_spaced(values: Sequence[str]) -> bool:
        steps = list_steps(values)
        return len(steps) == 1 and 0 not in steps and (len(columns) > 2 or steps == list_steps(row))

    if not is_evenly_spaced(row) or sum(map(is_evenly_spaced, body)) > len(body) / 4:
        return False
    first, second = row[columns[0]], row[columns[1]]
    are_years = 1900 <= float(first) <= 2100 and abs(float(second) - float(first)) <= 10
    are_years = are_years and "." not in "".join(row)
    if not (len(columns) >= 4 or are_years or (first, second) == ("0", "1")):
        return False
    outlier_count = sum(
        _is_outlier(row[column], [other[column] for other in body if column < len(other)])
        for column in columns
    )
    if len(columns) >= 6 or (2 * outlier_count > len(columns) and (len(columns) > 2 or are_years)):
        return True
    if outlier_count == 0 or len(columns) < min(len(row), 4):
        return False
    raise AmbiguousInputError(
        f"in {source}, is the first row ({join_truncated(row)}) a header?",
        "header",
        {True: "it is a header", False: "it is an example"},
    )


def _is_outlier(cell: str, column: Sequence[str]) -> bool:
    if not all(other.isdigit() for other in column if other not in cells.MISSING_NUMBER_STRINGS):
        return cell.isdigit() and not any(other.isdigit() for other in column)
    numbers = [int(other) for other in column if other.isdigit()] or [0]
    return not min(numbers) / 2 - 1 <= float(cell) <= 2 * max(numbers) + 1
