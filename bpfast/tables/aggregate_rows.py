"""Removal of the rows that spreadsheets add to their data: totals, statistics and footnotes.

A title alone proves nothing, since "Average" is a grade and "Max" a name. The row's numbers must
equal that statistic of the rows above, or the title must stand in a numeric column.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Collection
from functools import partial

import numpy as np

from bpfast.arrays.labels import normalize_name
from bpfast.tables import cells
from bpfast.tables.column_types import ColumnType, infer_text_column_type
from bpfast.tables.table import Table

MAX_FOOTER_ROWS = 12
MAX_TITLE_COLUMNS = 3  # A subtotal's title is in one of the first text columns.
MAX_COMPARED_COLUMNS = 20
TOTAL_PATTERN = r"(.* )?(grand |sub ?)?totals?( .*)?|sum|summe"

Statistic = Callable[[np.ndarray], float | np.number]
STATISTICS: dict[str, Statistic] = {
    TOTAL_PATTERN: np.nansum,
    r"average|avg|mean": np.nanmean,
    r"min(imum)?": np.nanmin,
    r"max(imum)?": np.nanmax,
    r"median": np.nanmedian,
    r"count": lambda values: np.count_nonzero(~np.isnan(values)),
    r"sd|std|(std?\.?|standard) ?dev\w*": partial(np.nanstd, ddof=1),
}


def drop_aggregate_rows(table: Table, known_categories: Collection[str] = ()) -> Table:
    """`known_categories` are a model's, and are never taken for titles."""
    if len(table) < 4 or not table.has_header:
        return table
    is_aggregate = np.zeros(len(table), bool)
    is_aggregate[_find_subtotal_rows(table)] = True
    is_aggregate[_find_footer_start(table, is_aggregate, known_categories) :] = True
    note = "Left out {n} row{s} of totals, statistics or footnotes: {some}."
    return table.drop_rows(is_aggregate, note)


def _normalize_title(cell: str) -> str:
    return normalize_name(cell).rstrip(":")


def _find_subtotal_rows(table: Table) -> list[int]:
    """Return rows such as "North total", whose numbers sum the rows since the previous one."""
    import pyarrow.compute as pc

    titled_rows: set[int] = set()
    for strings in list(table.text.values())[:MAX_TITLE_COLUMNS]:
        mask = pc.or_(pc.match_substring(strings, "otal"), pc.match_substring(strings, "OTAL"))
        rows = np.flatnonzero(mask.to_numpy())
        for row, cell in zip(rows.tolist(), strings.take(rows).to_pylist(), strict=True):
            if re.fullmatch(TOTAL_PATTERN, _normalize_title(cell)):
                titled_rows.add(row)
    subtotal_rows: list[int] = []
    for tested_count, row in enumerate(sorted(titled_rows), 1):
        start = subtotal_rows[-1] + 1 if subtotal_rows else 0
        if row > start + 1 and _matches_statistic(table, row, slice(start, row), np.nansum):
            subtotal_rows.append(row)
        elif 2 * len(subtotal_rows) <= tested_count:
            return []  # "Total" is only part of a name, and any match was a coincidence.
    return subtotal_rows


def _find_footer_start(
    table: Table, is_subtotal: np.ndarray, known_categories: Collection[str]
) -> int:
    """Return the first row that is certainly a statistic or a footnote, or else the row count."""
    row_count, titles = len(table), _list_footer_titles(table)
    example_rows = np.flatnonzero(~is_subtotal[: min(titles, default=row_count - 1)])
    for row, row_titles in sorted(titles.items()):
        for column, statistic in row_titles:
            cell = table.text[column][row].as_py().strip()
            if cell in known_categories or table.sample_cells(column).count(cell) > 1:
                continue
            if statistic is None:
                if " " in cell and not cells.is_number(cell):
                    return row
            elif _matches_statistic(table, row, example_rows, statistic) or infer_text_column_type(
                table, column
            ) in (ColumnType.NUMERIC, ColumnType.DATE):
                return row
        example_rows = np.append(example_rows, row)
    if not titles and row_count > 10:  # A total without a title needs two matching columns.
        last_row = row_count - 1
        if _matches_statistic(table, last_row, example_rows, np.nansum, min_match_count=2):
            return last_row
    return row_count


def _list_footer_titles(table: Table) -> dict[int, list[tuple[int, Statistic | None]]]:
    """For each last row that may be a footer: its titled columns, with None for a footnote."""
    footer: dict[int, list[tuple[int, Statistic | None]]] = {}
    for row in range(len(table) - 1, max(2, len(table) - MAX_FOOTER_ROWS), -1):
        titles = {c: _normalize_title(strings[row].as_py()) for c, strings in table.text.items()}
        titles = {column: title for column, title in titles.items() if title}
        statistics: list[tuple[int, Statistic | None]] = [
            (column, statistic)
            for column, title in titles.items()
            for pattern, statistic in STATISTICS.items()
            if re.fullmatch(pattern, title)
        ]
        has_one_cell = len(titles) == 1 and np.isnan(_get_stored_row(table, row)).all()
        if not (statistics or (has_one_cell and len(table.names) > 2)):
            break
        footer[row] = statistics or [(column, None) for column in titles]
    return footer


def _get_stored_row(table: Table, row: int) -> np.ndarray:
    for block in table.blocks:
        if row < len(block):
            return block[row]
        row -= len(block)
    raise IndexError(row)


def _matches_statistic(
    table: Table, row: int, rows: slice | np.ndarray, statistic: Statistic, min_match_count: int = 1
) -> bool:
    """Return whether most numbers in `row` equal the `statistic` of `rows`, after rounding."""
    stored = _get_stored_row(table, row)
    columns = [column for column, index in table.block_indices.items() if abs(stored[index]) > 0]
    columns += [c for c, text in table.text.items() if cells.is_number(text[row].as_py().strip())]
    match_count, mismatch_count = 0, 0
    max_mismatch_count = min(len(columns) // 3, 2)  # A row of totals may also hold a mean.
    for column in columns[:MAX_COMPARED_COLUMNS]:
        if column in table.block_indices:
            values = table.get_stored_numbers(column)
        else:
            dictionary = table.get_dictionary(column)
            decimal = table.forced_decimal or table.default_decimal or "."
            values = cells.parse_numbers(dictionary.values, decimal)[dictionary.indices]
        with warnings.catch_warnings(action="ignore"):
            exact = float(statistic(values[rows]))
            is_informative = statistic is np.nansum or np.nanstd(values[rows]) > 0
        roundings = [round(exact, digits) for digits in range(7)]
        if not np.isclose(roundings, values[row], rtol=1e-6, atol=0).any():
            mismatch_count += 1
        elif is_informative:
            match_count += 1
        if mismatch_count > max_mismatch_count:
            return False
    return match_count >= min_match_count
