"""The layout of a text file or a sheet: where the table starts, and which row is its header."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from statistics import median
from typing import NamedTuple

from bpfast.diagnostics import Diagnostics
from bpfast.io.options import ReadOptions
from bpfast.io.tabular.declared_roles import DeclaredRoles, parse_orange_roles, parse_output_count
from bpfast.io.tabular.numbered_header import is_numbered_header
from bpfast.tables import cells
from bpfast.tables.table import ID_NAME_PATTERN, Table, normalize_column_name
from bpfast.tables.target_names import NameRank, rank_target_name

Row = Sequence[str]
SAMPLE_ROWS = 20
MAX_HEADER_ROWS = 3  # Groups, names and units.
MAX_TITLE_ROWS = 8
SKIPPED_LINES_NOTE = "Skipped {n} line{s} of titles, units, comments or repeated headers: {some}."


class Layout(NamedTuple):
    names: list[str] | None
    start: int  # The index of the first row of data.
    width: int
    skipped_rows: list[int]  # The rows above `start` that hold text, except for the header.
    roles: DeclaredRoles

    @property
    def named_width(self) -> int:
        """The cells that a row needs. Unnamed columns at the end are only trailing separators."""
        named = [column for column, name in enumerate(self.names or ()) if name]
        return named[-1] + 1 if named else self.width

    def create_table(self, source: str) -> Table:
        table = Table(source, self.names, self.width)
        table.declared.targets.update(self.roles.targets)
        table.declared.identifiers.update(self.roles.identifiers)
        return table

    def filter_examples(
        self,
        rows: Iterable[tuple[int, Row]],
        keeps_empty_rows: bool,
        diagnostics: Diagnostics,
        is_last: bool = True,
    ) -> Iterator[tuple[int, Row]]:
        """Yield those of the numbered `rows` that are examples. `is_last` means that none follow.

        With `keeps_empty_rows`, a row of empty cells between two examples is one too, so that
        predictions stay aligned with their file.
        """
        empty_rows: list[tuple[int, Row]] = []
        for number, row in rows:
            if not (is_comment_or_blank(row) or self._is_header(row) or _is_prose(row, self.width)):
                yield from empty_rows
                empty_rows.clear()
                yield number, row
            elif any(map(str.strip, row)):
                diagnostics.add(SKIPPED_LINES_NOTE, [f"row {number}"])
            elif keeps_empty_rows and len(row) == self.width > 1:
                empty_rows.append((number, row))
        if not is_last:
            yield from empty_rows

    def _is_header(self, row: Row) -> bool:
        """Concatenated files repeat their header."""
        if not self.names or len(row) != self.width or self.names[-1].strip() not in row[-1]:
            return False
        return [cell.strip(" \ufeff") for cell in row] == [name.strip() for name in self.names]


def _is_prose(row: Row, width: int) -> bool:
    if 1 < len(row) < width - 1 and re.match(r"[^\W\d]+: \w", row[0]):  # "Source: office, 2024"
        return True
    return len(row) == 1 < width and re.search(r"[^\W\d].* \w|\d [^\W\d]", row[0]) is not None


def is_comment_or_blank(row: Row) -> bool:
    """A Markdown code fence counts as a comment."""
    filled = list(islice(filter(str.strip, row), 2))
    if len(filled) != 1:
        return not filled
    pattern = r"\s*(#(?! ?\d+$)|```)" if len(row) == 1 else r"\s*(# \D|```)"
    return re.match(pattern, filled[0]) is not None


def find_usual_width(rows: Sequence[Row]) -> tuple[int, float]:
    """Return the commonest length of the later rows, and the fraction of them that have it."""
    later = rows[len(rows) // 2 :]
    width, count = Counter(map(len, later)).most_common(1)[0]
    return width, count / len(later)


def find_layout(source: str, raw_rows: Sequence[Row], options: ReadOptions) -> Layout:
    """`raw_rows` are the first rows of the file."""
    rows = [[cell.strip() for cell in row] for row in raw_rows]
    search = _HeaderSearch(source, rows, options)
    header: int | None
    if options.header is not False and (roles := parse_orange_roles(rows)):
        header, start = 0, 3
    else:
        header, start = search.find_header()
        roles = parse_output_count(rows[:start], search.width)
    skipped_rows = [index for index in range(start) if any(rows[index]) and index != header]
    if header is None:
        return Layout(None, start, search.width, skipped_rows, roles)
    # Trailing spaces may be all that distinguishes two names, so `Table` cleans them.
    names = [name.lstrip() for name in raw_rows[header]]
    names[0] = names[0].removeprefix("# ")
    if len(names) < search.width:  # R omits the name of its row labels. Others add a separator.
        names = ["", *names] if any(row[-1] for row in search.body) else [*names, ""]
    elif len(names) > search.width and (names[0] == "#" or not names[-1]):
        names = names[1:] if names[0] == "#" else names[:-1]
    return Layout(names, start, len(names), skipped_rows, roles)


def _is_quantity(cell: str) -> bool:
    return cells.is_number(cell.strip("'")) or (" " in cell and cells.find_unit(cell) is not None)


class _HeaderSearch:
    def __init__(self, source: str, rows: Sequence[Row], options: ReadOptions) -> None:
        self.source, self.rows, self.options, self.schema = (
            source,
            rows,
            options,
            options.expected.schema,
        )
        self.content = [row for row in rows if not is_comment_or_blank(row)]
        self.width, _ = find_usual_width(self.content)
        later_rows = self.content[len(self.content) // 2 :]
        self.body = [row for row in later_rows if len(row) == self.width][-SAMPLE_ROWS:]
        self.numeric_columns = [column for column in range(self.width) if self._is_numeric(column)]
        self.usual_filled_count = median(sum(map(bool, row)) for row in self.body)
        names = {*options.target, *options.ignore, *options.keep} - {"first", "last"}
        names.update(self.schema.order if self.schema and self.schema.has_header else ())
        self.known_names = {normalize_column_name(str(name)) for name in names}
        self.known_values = self.schema.categories if self.schema else set()
        if options.expected.classes is not None:
            self.known_values.update(options.expected.classes.tolist())

    def _is_numeric(self, column: int) -> bool:
        present = [
            row[column] for row in self.body if row[column] not in cells.MISSING_NUMBER_STRINGS
        ]
        return 2 * sum(map(_is_quantity, present)) > len(present)

    def find_header(self) -> tuple[int | None, int]:
        """Return the index of the header, if there is one, and that of the first row of data."""
        rows, headings = self.rows, list[int]()
        indices = range(min(len(rows), SAMPLE_ROWS))
        start = next(
            (i for i in indices if self._names_features(rows[i]) or self._follows_preamble(i)), 0
        )
        while start < len(rows):
            if not (is_comment_or_blank(rows[start]) or (not headings and self._is_title(start))):
                if len(headings) == MAX_HEADER_ROWS or not self._is_heading(
                    rows[start], not headings
                ):
                    break
                headings.append(start)
            start += 1
        return max(headings, key=self._rank_heading, default=None), start

    def _rank_heading(self, index: int) -> tuple[int, bool, bool]:
        row = self.rows[index]
        return len(set(row) - {""}), any(map(self._is_name, row)), not any(map(_is_quantity, row))

    def _is_name(self, cell: str) -> bool:
        is_known = normalize_column_name(cell) in self.known_names
        is_target_name = len(cell) > 1 and rank_target_name(cell) >= NameRank.POSSIBLE
        return (
            (is_known or is_target_name)
            and cell not in self.known_values
            and not cells.is_number(cell)
        )

    def _names_features(self, row: Row) -> bool:
        """Return whether `row` holds the name of each of the model's columns."""
        schema = self.schema
        if (
            not (schema and schema.has_header)
            or self.options.header is False
            or len(row) < len(schema.inputs)
        ):
            return False
        return {*map(normalize_column_name, schema.column_names)} <= {
            *map(normalize_column_name, row)
        }

    def _find_unique_strings(self, row: Row) -> dict[int, str]:
        """Return the cells that are not numbers and do not occur elsewhere in their column."""
        return {
            column: cell
            for column, cell in enumerate(row[: self.width])
            if cell not in cells.MISSING_NUMBER_STRINGS
            and cell not in self.options.sentinels
            and cell not in self.known_values
            and not _is_quantity(cells.strip_qualifier(cell))
            and not any(
                other[column : column + 1] == [cell] and other != row for other in self.content
            )
        }

    def _is_heading(self, row: Row, is_first: bool) -> bool:
        numeric = self.numeric_columns
        if abs(len(row) - self.width) > 1 or self.options.header is False:
            return False
        if is_first and (self.options.header or self._names_features(row)):
            return True
        if not numeric:
            return self._heads_text_columns(row) if is_first else self._is_unlike_text_rows(row)
        strings = self._find_unique_strings(row)
        number_count = sum(_is_quantity(row[column]) for column in numeric if column < len(row))
        if 2 * len(strings.keys() & numeric) > number_count:
            return is_first or number_count == 0
        has_name = any(
            self._is_name(cell) or (column in numeric and ID_NAME_PATTERN.search(cell))
            for column, cell in strings.items()
        )
        return is_first and (has_name or is_numbered_header(self.source, row, self.body))

    def _is_title(self, index: int) -> bool:
        """A sparse row is a title if it could be no example, or if a header follows it."""
        row, min_filled_count = self.rows[index], self.usual_filled_count / 2
        filled = [column for column, cell in enumerate(row) if cell]
        first_cell = row[filled[0]]
        if cells.is_number(first_cell) or (
            len(row) >= self.width - 1 and len(filled) > min_filled_count
        ):
            return False
        is_misplaced = (
            filled[0] in self.numeric_columns and first_cell not in cells.MISSING_NUMBER_STRINGS
        )
        if len(row) < self.width or is_misplaced:
            return True
        following = self.rows[index + 1 : index + 1 + MAX_TITLE_ROWS]
        next_full_row = next(
            (row for row in following if sum(map(bool, row)) > min_filled_count), ()
        )
        return self._is_heading(next_full_row, is_first=True)

    def _follows_preamble(self, index: int) -> bool:
        """Return whether row `index` is a header below rows that hold numbers but are no examples.

        Those are a logger's settings before a blank line, or a few rows above a row of names.
        """
        row, numeric = self.rows[index], self.numeric_columns
        above = [other for other in self.rows[:index] if any(other)]
        if self.options.header is False or not any(
            _is_quantity(c) for other in above for c in other
        ):
            return False
        are_settings = 0 in numeric and not any(_is_quantity(other[0]) for other in above)
        if are_settings and any(row) and not any(self.rows[index - 1]):
            return self._is_heading(row, is_first=True)
        if len(above) >= MAX_HEADER_ROWS or len(row) != self.width or len(numeric) < 2:
            return False
        strings = self._find_unique_strings(row)
        names_all_columns = len({strings.get(column) for column in numeric} - {None}) == len(
            numeric
        )
        return names_all_columns and not any(
            self._find_unique_strings(other).keys() & numeric for other in above
        )

    def _list_other_rows(self, row: Row) -> list[Row]:
        return [other for other in self.content if other != row and len(other) == len(row)]

    def _heads_text_columns(self, row: Row) -> bool:
        """Above columns of text, a header's cells do not recur."""
        others = self._list_other_rows(row)
        recurs = [
            cell in self.known_values or any(other[column] == cell for other in others)
            for column, cell in enumerate(row)
        ]
        if any(self._is_name(cell) and not again for cell, again in zip(row, recurs, strict=True)):
            return True
        return not any(recurs) and (len(others) > 2 or not others)

    def _is_unlike_text_rows(self, row: Row) -> bool:
        """Return whether `row` shares no value with the others, which have few in each column."""
        others = self._list_other_rows(row)
        columns = [set(column) for column in zip(*others, strict=True)]
        categorical_count = sum(len(values) <= len(others) / 4 for values in columns)
        is_new = self.known_values.isdisjoint(row) and not any(map(set.__contains__, columns, row))
        return categorical_count > 1 and is_new
