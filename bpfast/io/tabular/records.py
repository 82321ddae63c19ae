"""The record boundaries of delimited text, including text with unbalanced quotes.

This only finds the dialect and the rows that are examples. Arrow parses the cells.
"""

from __future__ import annotations

import csv
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bpfast.tables import cells

MAX_CELL_LINES = 100_000
MAX_CELL_CHARACTERS = 2**31 - 1


class Record(NamedTuple):
    start: int  # The index of its first line.
    end: int
    cells: list[str]
    has_stray_quote: bool = False  # A quote that opens a cell, but is read as a character.


def iterate_records(lines: Sequence[str], separator: str, width: int = 0) -> Iterator[Record]:
    """`width` is the cell count of the rows before `lines`, if there are any."""
    csv.field_size_limit(MAX_CELL_CHARACTERS)  # The `csv` module has no limit for one reader.
    if separator == " ":
        lines = [" ".join(line.split()) + "\n" for line in lines]
    start = 0
    while start < len(lines):
        yield (record := _read_record(lines, start, separator, width))
        start, width = record.end, len(record.cells)


def _read_record(lines: Sequence[str], start: int, separator: str, width: int) -> Record:
    """An open quote continues over the next lines, unless those look like rows of their own."""
    line_cells, is_open = _split_line(lines[start], separator)
    one_line = Record(start, start + 1, line_cells, is_open)
    if not is_open:
        return one_line
    following = map(lines.__getitem__, range(start, min(start + MAX_CELL_LINES, len(lines))))
    reader = csv.reader(following, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        row = next(reader)
    except csv.Error:
        return one_line
    several_lines = Record(start, start + reader.line_num, row)
    if len(row) == width != len(line_cells):
        return several_lines
    inner_rows = [_split_line(line, separator)[0] for line in lines[start + 1 : several_lines.end]]
    numeric = [column for column, cell in enumerate(line_cells) if cells.is_number(cell.strip())]
    similar_count = sum(
        len(inner) == len(line_cells) > 1
        and all(
            cells.is_number(inner[c].strip()) or inner[c] in cells.MISSING_NUMBER_STRINGS
            for c in numeric
        )
        for inner in inner_rows
    )
    has_evidence = (
        numeric or len(inner_rows) > 2 or '"' in line_cells
    )  # A lone quote is a ditto mark.
    return one_line if 2 * similar_count > len(inner_rows) and has_evidence else several_lines


def _split_line(line: str, separator: str) -> tuple[list[str], bool]:
    """Return the cells, and whether a quote was left open. Such a quote becomes a character."""
    line = line.rstrip("\r\n")
    if '"' not in line:
        return line.split(separator), False
    row = next(csv.reader([line + "\n"], delimiter=separator, skipinitialspace=True))
    if not row[-1].endswith("\n"):
        return row, False
    return [*row[:-1], *f'"{row[-1][:-1]}'.split(separator)], True
