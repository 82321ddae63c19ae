"""Excel and OpenDocument workbooks."""

from __future__ import annotations

import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from bpfast.errors import AmbiguousInputError, EmptyDataError, import_optional
from bpfast.io.options import ReadOptions
from bpfast.io.tabular.layout import SKIPPED_LINES_NOTE, find_layout, is_comment_or_blank
from bpfast.system.limits import require_memory
from bpfast.tables.arrow import format_cell, load_rows
from bpfast.tables.table import Table, find_name

if TYPE_CHECKING:
    from python_calamine import CalamineSheet, CalamineWorkbook

CellIndex = tuple[int, int]
HEAD_ROWS = 200
TRAIN_SHEET_PATTERN = r"(?i)(?<![a-z])train(ing)?(?![a-z])|^train"
TEST_SHEET_PATTERNS = (
    r"(?i)(?<![a-z])test(ing)?(?![a-z])|^test",
    r"(?i)^val(id(ation)?)?(?![a-z])",
)


def read_workbook(path: Path, source: str, options: ReadOptions) -> Table:
    calamine = import_optional("python_calamine", "files")
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            require_memory(2 * sum(member.file_size for member in archive.infolist()), source)
    with path.open("rb") as file:
        book = calamine.CalamineWorkbook.from_filelike(file)
    names = _list_candidate_sheets(book, source, options)
    try:
        sheets = [book.get_sheet_by_name(name, load_merged_cells=True) for name in names]
    except calamine.MergedCellsNotSupported:  # OpenDocument
        sheets = [book.get_sheet_by_name(name, load_merged_cells=False) for name in names]
    sheet = max(sheets, key=lambda sheet: sheet.height * sheet.width)
    table = _convert_sheet(sheet, source, options)
    if options.sheet is None and (others := [repr(n) for n in book.sheet_names if n != sheet.name]):
        name = repr(sheet.name).replace("{", "{{").replace("}", "}}")
        table.diagnostics.add(
            f"Read the sheet {name}, and left out the sheet{{s}} {{all}}.", others
        )
    return table


def _list_candidate_sheets(book: CalamineWorkbook, source: str, options: ReadOptions) -> list[str]:
    """Read the largest of: the named sheet, the training or test set, or any visible sheet."""
    if options.sheet is not None:
        if (index := find_name(book.sheet_names, options.sheet)) is None:
            choices = {name: f"the sheet {name!r}" for name in book.sheet_names}
            raise AmbiguousInputError(f"{source} has no sheet {options.sheet!r}", "sheet", choices)
        return [book.sheet_names[index]]
    is_visible = import_optional("python_calamine", "files").SheetVisibleEnum.Visible
    visible = [sheet.name for sheet in book.sheets_metadata if sheet.visible == is_visible]
    training = [name for name in visible if re.search(TRAIN_SHEET_PATTERN, name)]
    if training and options.prefers_test_set:
        for pattern in TEST_SHEET_PATTERNS:
            if tests := [name for name in visible if re.search(pattern, name)]:
                return tests
    return training or visible


def _convert_sheet(sheet: CalamineSheet, source: str, options: ReadOptions) -> Table:
    rows: list[list] = sheet.to_python()
    head = [[c if isinstance(c, str) else format_cell(c) for c in row] for row in rows[:HEAD_ROWS]]
    if sheet.start is None or all(map(is_comment_or_blank, head)):
        raise EmptyDataError(f"{source} has no examples")
    layout, first_number = find_layout(source, head, options), sheet.start[0] + 1
    table = layout.create_table(source)
    for index in layout.skipped_rows:
        table.diagnostics.add(SKIPPED_LINES_NOTE, [f"row {first_number + index}"])
    _fill_merged_cells(rows, layout.start, sheet.merged_cell_ranges or (), sheet.start)
    numbered = ((first_number + i, [*map(str, rows[i])]) for i in range(layout.start, len(rows)))
    examples = layout.filter_examples(numbered, not options.requires_targets, table.diagnostics)
    if not (row_numbers := [number for number, _ in examples]):
        raise EmptyDataError(f"{source} has a header, but no examples")
    load_rows(table, [rows[number - first_number] for number in row_numbers])
    table.row_numbers = np.array(row_numbers)
    table.default_decimal = "." if any((block % 1 > 0).any() for block in table.blocks) else None
    return table


def _fill_merged_cells(
    rows: list[list],
    first_row: int,
    ranges: Sequence[tuple[CellIndex, CellIndex]],
    origin: CellIndex,
) -> None:
    """From `first_row` on, copy a cell that is merged over several rows into each of them."""
    for (top, left), (bottom, _) in ranges:
        top, bottom, column = top - origin[0], bottom - origin[0], left - origin[1]
        if top >= first_row and 0 <= column < len(rows[0]):
            for row in rows[top + 1 : bottom + 1]:
                row[column] = rows[top][column]
