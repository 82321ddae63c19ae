"""A column's cells as numbers.

Given a model's `NumberFormat`, a value depends only on its own cell. The other rows can cause an
error, but never change the value.
"""

from __future__ import annotations

import re
import unicodedata
import warnings
from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from bpfast.errors import AmbiguousInputError, InputError, format_option
from bpfast.tables import cells
from bpfast.tables.column_types import ColumnType, find_shared_unit, infer_text_column_type
from bpfast.tables.table import ParsedColumn, Table

if TYPE_CHECKING:
    import pyarrow as pa

DAYS = "days since 1970"  # The unit of a column of dates that is kept as a feature.
NAMED_VALUES = {"true": 1.0, "false": 0.0, "inf": np.inf, "-inf": -np.inf, "infinity": np.inf}


class NumberFormat(NamedTuple):
    """How the numbers of a column are written."""

    unit: str = ""  # The suffix of each number, such as % or kg.
    decimal: str | None = None  # None in models of format 1, which did not record it.
    placeholders: tuple[str, ...] = ()  # Strings such as "n.d." that meant missing in training.
    magnitudes: tuple[float, float] | None = None  # The range of |value| in training.


def infer_number_format(table: Table, column: int) -> NumberFormat:
    decimal = table.forced_decimal or table.default_decimal
    if column in table.block_indices:
        return NumberFormat(decimal=decimal or ".")
    sample = set(table.sample_cells(column)) - cells.MISSING_NUMBER_STRINGS
    if any(map(cells.is_date, sample)) and infer_text_column_type(table, column) is ColumnType.DATE:
        return NumberFormat(DAYS, ".")
    unit = find_shared_unit([cell for cell in sample if not cells.is_number(cell)]) or ""
    sample = {cell.removesuffix(unit).rstrip() for cell in sample}
    votes = Counter(mark for cell in sample for mark in cells.find_decimal_marks([cell]))
    if votes:
        decimal = votes.most_common(1)[0][0]
    elif decimal is None:
        all_cells = (cell for other in table.text for cell in table.sample_cells(other))
        marks = cells.find_decimal_marks(all_cells)
        ambiguous = sorted(cell for cell in sample if "," in cell and cells.is_number(cell))
        if ambiguous and len(marks) != 1:
            raise _create_decimal_error(table, column, ambiguous[0])
        decimal = marks.pop() if len(marks) == 1 else "."
    return NumberFormat("%" if any(cell.endswith("%") for cell in sample) else unit, decimal)


def get_numbers(table: Table, column: int) -> np.ndarray:
    """Return the values of a numeric column, in the format that its own cells show."""
    return parse_numeric_column(table, column).values


def parse_numeric_column(
    table: Table, column: int, number_format: NumberFormat | None = None
) -> ParsedColumn:
    """Parse a column in `number_format`, or by default in the format that its own cells show."""
    if column in table.block_indices:
        values = table.get_stored_numbers(column)
        if number_format is not None:
            values = _align_percentages(table, column, number_format, values, np.False_)
        return ParsedColumn(values, {}, {})
    if (column, number_format) not in table.parsed_columns:
        if number_format is None:
            parsed = parse_numeric_column(table, column, infer_number_format(table, column))
        else:
            parsed = _parse_text_column(table, column, number_format)
        table.parsed_columns[column, number_format] = parsed
    return table.parsed_columns[column, number_format]


def _parse_text_column(table: Table, column: int, number_format: NumberFormat) -> ParsedColumn:
    if number_format.decimal is None:
        inferred = infer_number_format(table, column)
        number_format = number_format._replace(decimal=inferred.decimal)
    dictionary = table.get_dictionary(column)
    values, placeholders, qualified = _parse_dictionary(table, column, number_format)
    values[np.isin(values, cells.parse_numeric_sentinels(table.sentinels))] = np.nan
    if number_format.magnitudes is not None:
        has_sign = cells.search_strings(dictionary.values, r"%\)?$")
        values = _align_percentages(table, column, number_format, values, has_sign)
    return ParsedColumn(values[dictionary.indices], placeholders, qualified)


def _parse_dictionary(table: Table, column: int, number_format: NumberFormat) -> ParsedColumn:
    """Parse each distinct cell of a text column."""
    import pyarrow as pa
    import pyarrow.compute as pc

    strings, unit = table.get_dictionary(column).values, number_format.unit
    if unit == DAYS:
        return ParsedColumn(_parse_dates(table, column), {}, {})
    if unit not in ("", "%"):
        without_unit = pc.utf8_rtrim_whitespace(pc.utf8_slice_codeunits(strings, 0, -len(unit)))
        strings = pc.if_else(pc.ends_with(strings, unit), without_unit, strings)
    mark = number_format.decimal or "."
    other_mark = "," if mark == "." else "."
    values, has_other_mark = cells.parse_numbers(strings, mark), False
    unparsed = np.flatnonzero(np.isnan(values))
    cleaned = [
        cells.clean_text(unicodedata.normalize("NFKC", text)).strip('"')
        for text in strings.take(unparsed).to_pylist()
    ]
    placeholders: dict[str, int] = {}
    qualified: dict[str, int] = {}
    if not cells.MISSING_NUMBER_STRINGS.issuperset(cleaned):
        unqualified = pa.array(map(cells.strip_qualifier, cleaned), pa.string())
        own, other = (cells.parse_numbers(unqualified, each) for each in (mark, other_mark))
        values[unparsed] = np.where(np.isnan(own), other, own)
        has_other_mark = bool((np.isnan(own) & ~np.isnan(other)).any())
        _, first_rows = np.unique(table.get_dictionary(column).indices, return_index=True)
        for index, text in zip(unparsed.tolist(), cleaned, strict=True):
            row = int(first_rows[index])
            if text.lower() in NAMED_VALUES:
                values[index] = NAMED_VALUES[text.lower()]
            elif not np.isnan(values[index]):
                if text != cells.strip_qualifier(text):
                    qualified[text] = row
            elif not {text, text.upper()} & cells.MISSING_NUMBER_STRINGS:
                if not cells.is_placeholder(text):
                    raise create_not_a_number_error(table, row, column, text)
                placeholders[text] = row
    _resolve_ambiguous_marks(table, column, number_format, strings, values, has_other_mark)
    return ParsedColumn(values, placeholders, qualified)


def create_not_a_number_error(table: Table, row: int, column: int, text: str) -> InputError:
    reason = f"{table.describe_cell(row, column)}: {text!r} is not a number like the others"
    return AmbiguousInputError(
        f"{reason}. Correct it, or declare it a missing value",
        "missing",
        {text: "it means missing"},
    )


def _resolve_ambiguous_marks(
    table: Table,
    column: int,
    number_format: NumberFormat,
    strings: pa.Array,
    values: np.ndarray,
    has_other_mark: bool,
) -> None:
    """Update `values` for strings such as "1,234", whose two readings differ a thousandfold."""
    indices = np.flatnonzero(cells.search_strings(strings, cells.AMBIGUOUS_NUMBER_PATTERN))
    if not len(indices):
        return
    mark = number_format.decimal or "."
    own = values[indices]
    other = cells.parse_numbers(strings.take(indices), "," if mark == "." else ".")
    if table.forced_decimal:
        uses_other = np.full(len(own), table.forced_decimal != mark)
    else:
        low, high = number_format.magnitudes or (0, 0)
        other_fits = (abs(other) >= low / 2) & (abs(other) <= high * 2)
        uses_other = other_fits & ~((abs(own) >= low / 10) & (abs(own) <= high * 10))
        is_unresolved = ~uses_other & ~np.isnan(own) & (other_fits | (not high))
        if has_other_mark and is_unresolved.any():
            raise _create_decimal_error(table, column, strings[indices[is_unresolved][0]].as_py())
    values[indices] = np.where(uses_other & ~np.isnan(other), other, own)


def _find_first_row(table: Table, column: int, prefix: str) -> int:
    dictionary = table.get_dictionary(column)
    strings = dictionary.values.to_pylist()
    index = next(index for index, text in enumerate(strings) if text.startswith(prefix))
    return int(np.argmax(dictionary.indices == index))


def _create_decimal_error(table: Table, column: int, cell: str) -> AmbiguousInputError:
    location = table.describe_cell(_find_first_row(table, column, cell), column)
    return AmbiguousInputError(
        f"{location}: the mark in {cell!r} could stand for thousands or decimals",
        "decimal",
        {".": "the point is the decimal mark", ",": "the comma is the decimal mark"},
    )


def _parse_dates(table: Table, column: int) -> np.ndarray:
    """Return days since 1970. Only dates that start with the year are unambiguous."""
    days = []
    for text in table.get_dictionary(column).values.to_pylist():
        try:
            if text in cells.MISSING_NUMBER_STRINGS or text == "NaT":
                days.append(np.nan)
                continue
            if not re.match(r"\d{4}[-/]", text):
                raise ValueError(text)
            with warnings.catch_warnings(action="ignore"):  # NumPy warns as it converts to UTC.
                date = np.datetime64(text.replace("/", "-"), "s")
            days.append((date - np.datetime64(0, "s")) / np.timedelta64(1, "D"))
        except ValueError:
            location = table.describe_cell(_find_first_row(table, column, text), column)
            raise InputError(
                f"{location}: the order of day, month and year in {text!r} is ambiguous. Write "
                f"the dates as 2024-01-31, or do not name the column in {format_option('keep')}"
            ) from None
    return np.array(days)


def _align_percentages(
    table: Table,
    column: int,
    number_format: NumberFormat,
    values: np.ndarray,
    has_sign: np.ndarray | np.bool_,
) -> np.ndarray:
    """A workbook holds 0.12 where its CSV says 12%, so a model may be given either."""
    if number_format.magnitudes is None:
        return values
    high, subjects = number_format.magnitudes[1], [table.describe_column(column)]
    if number_format.unit != "%":
        if high > 2 or not has_sign.any():
            return values
        table.diagnostics.add("Read 12% as 0.12, as it was in training, in {some}.", subjects)
        return np.where(has_sign, values / 100, values)
    is_unsigned = ~has_sign & (abs(values) > 0)
    is_fraction = is_unsigned & (100 * abs(values) <= min(5 * high, max(100, 1.5 * high)))
    if not is_fraction.any():
        return values
    if (is_percentage := is_unsigned & ~is_fraction).any():
        raise InputError(
            f"{table.source}, {subjects[0]}: it held percentages in training, and "
            f"{values[is_fraction][0]:g} could be a fraction where {values[is_percentage][0]:g} "
            "could not. Write them with a % sign"
        )
    table.diagnostics.add("Read 0.12 as 12%, as it was in training, in {some}.", subjects)
    return np.where(is_fraction, 100 * values, values)
