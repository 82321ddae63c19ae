"""CSV and other delimited text.

The first rows determine the dialect and the layout. Arrow then parses every cell, in chunks that
run concurrently. A chunk with other lines than examples is filtered first.
"""

from __future__ import annotations

import codecs
import csv
import io
import itertools
import re
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import csv as arrow_csv

from bpfast.diagnostics import Diagnostics
from bpfast.errors import EmptyDataError, InputError
from bpfast.io.options import ReadOptions
from bpfast.io.streams import open_bytes, open_text, read_head, resolve_encoding
from bpfast.io.tabular.dialect import PADDING_PATTERN, Dialect, infer_dialect, read_first_lines
from bpfast.io.tabular.layout import SKIPPED_LINES_NOTE, Layout, Row, find_layout
from bpfast.io.tabular.records import MAX_CELL_LINES, iterate_records
from bpfast.preprocessing.columns import NumericColumn
from bpfast.tables import cells
from bpfast.tables.table import Batch, Table

MIN_SAMPLE_ROWS, SAMPLE_CELLS = 20, 3000
MIN_CHUNK_BYTES, MAX_CHUNK_BYTES = 2**20, 2**24
CHUNK_BYTES_PER_COLUMN = 4000  # Arrow has a fixed cost for each column of each chunk.
MAX_RETRIES = 3  # After this many columns have turned out to be text, all are read as text.
# The numbers that Arrow reads without loss. 007 and 20-digit codes would lose their spelling.
_PLAIN_NUMBER_PATTERNS = {
    mark: re.compile(rf"[-+]?(?!0\d+$|\d{{16,}}$)(\d+[{mark}]?\d*|[{mark}]\d+)([eE][-+]?\d+)?$")
    for mark in ".,"
}
_NULL_VALUES = [prefix + text for text in cells.MISSING_NUMBER_STRINGS for prefix in ("", " ")]


def read_delimited(path: Path, source: str, options: ReadOptions) -> Table:
    encoding = resolve_encoding(path, options.encoding)
    lines = read_first_lines(path, source, encoding)
    dialect, records = infer_dialect(lines), []
    if dialect.is_padded:
        lines = [re.sub(PADDING_PATTERN, "", line) for line in lines]
    for record in iterate_records(lines, dialect.separator):
        records.append(record)
        if len(records) >= MIN_SAMPLE_ROWS and len(records) * len(record.cells) > SAMPLE_CELLS:
            break
    layout = find_layout(source, [record.cells for record in records], options)
    if layout.start == len(records):
        raise EmptyDataError(f"{source} has a header, but no examples")
    table = layout.create_table(source)
    for index in layout.skipped_rows:
        table.diagnostics.add(SKIPPED_LINES_NOTE, [f"row {records[index].start + 1}"])
    body = [record.cells for record in records[layout.start :] if len(record.cells) == layout.width]
    body = [[cell.strip() for cell in row] for row in body[: max(5, SAMPLE_CELLS // layout.width)]]
    text_columns = _infer_storage(table, body, dialect.separator, options)
    reader = _BodyReader(table, dialect, layout, keeps_empty_rows=not options.requires_targets)
    for attempt in itertools.count(1):
        try:
            reader.load_chunks(
                _iterate_chunks(path, encoding, records[layout.start].start, layout.width),
                text_columns,
            )
            break
        except pa.ArrowInvalid as error:  # A later row may show that a column is not numeric.
            if "invalid UTF8" in str(error):
                raise UnicodeError("its later rows are not UTF-8") from None
            if not (match := re.search(r"column #(\d+).*conversion error", str(error))):
                raise
            text_columns |= {int(match[1])} if attempt < MAX_RETRIES else {*range(layout.width)}
    return table


def _infer_storage(
    table: Table, body: Sequence[Row], separator: str, options: ReadOptions
) -> set[int]:
    """Set the table's decimal marks, and return the columns that Arrow must leave as text."""
    marks, schema = (
        cells.find_decimal_marks({cell for row in body for cell in row}),
        options.expected.schema,
    )
    file_mark = "." if separator == "," else None
    if len(marks) == 1:
        file_mark = marks.pop()
    columns = (*schema.inputs, *schema.numeric_targets) if schema else ()
    known = [column for column in columns if isinstance(column, NumericColumn) and column.decimal]
    table.forced_decimal = options.decimal
    table.default_decimal = options.decimal or file_mark or (known[0].decimal if known else None)
    if known and not options.decimal:
        is_as_in_training = all(column.decimal == table.default_decimal for column in known)
        has_thousands = any(c.magnitudes[0] > 10 and c.magnitudes[1] >= 500 for c in known)
        if is_as_in_training and separator == "," and file_mark == ".":
            table.forced_decimal = "."
        elif has_thousands or not is_as_in_training:
            return set(range(len(table.names)))  # The training range must decide what 1.234 means.
    categorical = {column.name for column in columns if column.categories}
    plain_number = _PLAIN_NUMBER_PATTERNS[table.default_decimal or "."]
    may_group_with_point = separator == ";" and not table.default_decimal
    return {
        column
        for column, name in enumerate(table.names)
        if table.has_id_name(column)
        or (table.has_header and name in categorical)
        or not all(
            map(plain_number.match, {row[column] for row in body} - cells.MISSING_NUMBER_STRINGS)
        )
        or (may_group_with_point and any("." in row[column] for row in body))
    }


class _Chunk(NamedTuple):
    text: bytes  # Whole records, in UTF-8.
    line_numbers: range
    is_last: bool


def _iterate_chunks(
    path: Path, encoding: str, skipped_line_count: int, width: int
) -> Iterator[_Chunk]:
    size = min(max(MIN_CHUNK_BYTES, CHUNK_BYTES_PER_COLUMN * width), MAX_CHUNK_BYTES)
    has_bare_cr = (
        re.search(rb"\r[^\n]", read_head(path, 2**16)) is not None
    )  # Old Mac line endings.
    is_utf8 = encoding in ("utf-8", "utf-8-sig") and not has_bare_cr
    with open_bytes(path) if is_utf8 else open_text(path, encoding) as file:

        def to_bytes(data: str | bytes) -> bytes:
            return data.encode() if isinstance(data, str) else data

        for _ in range(skipped_line_count):
            file.readline()
        next_line, line_number = (
            to_bytes(file.readline()).removeprefix(codecs.BOM_UTF8),
            skipped_line_count + 1,
        )
        while next_line:
            parts = [next_line, to_bytes(file.read(size)), to_bytes(file.readline())]
            is_quote_open = sum(part.count(b'"') for part in parts if b'"' in part) % 2
            # A chunk ends neither inside a quoted cell nor before an empty row.
            while (next_line := to_bytes(file.readline())) and len(parts) < MAX_CELL_LINES:
                if not is_quote_open and next_line.strip(b"\r\n\t;|, "):
                    break
                parts.append(next_line)
                is_quote_open ^= next_line.count(b'"') % 2
            text = b"".join(parts)
            text = text if text.endswith(b"\n") else text + b"\n"
            line_count = int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n")))
            yield _Chunk(text, range(line_number, line_number + line_count), not next_line)
            line_number += line_count


class _ParsedChunk(NamedTuple):
    batches: list[Batch]
    row_numbers: np.ndarray
    diagnostics: Diagnostics


class _BodyReader:
    def __init__(
        self, table: Table, dialect: Dialect, layout: Layout, keeps_empty_rows: bool
    ) -> None:
        self.table, self.dialect, self.layout = table, dialect, layout
        self.keeps_empty_rows = keeps_empty_rows
        separator = re.escape(dialect.separator).encode()
        names = [re.escape(name.strip()).encode() for name in layout.names or ["\0"]]
        header = (b'[ "]*%s[ "]*' % separator).join(names[:3])
        # The start of a line that has the usual number of cells, but may be no example.
        self._irregular_line = re.compile(
            rb'\n(?:[#`]|\xef\xbb\xbf|[ "%s]*\r?\n|[ "]*%s)' % (separator, header)
        )
        self._padded_quoted_cell = re.compile(
            rb'(?m)(^|%s) *("(?:[^"\n]|"")*+")(?= *(?:%s|\r?$))' % (separator, separator)
        )

    def load_chunks(self, chunks: Iterator[_Chunk], text_columns: set[int]) -> None:
        parsed: list[_ParsedChunk] = []

        def iterate_batches() -> Iterator[Batch]:
            for chunk in self._parse_concurrently(chunks, text_columns):
                parsed.append(chunk._replace(batches=[]))
                yield from chunk.batches

        self.table.load_batches(iterate_batches())
        self.table.row_numbers = np.concatenate([chunk.row_numbers for chunk in parsed])
        for chunk in parsed:
            self.table.diagnostics = self.table.diagnostics.merge(chunk.diagnostics)

    def _parse_concurrently(
        self, chunks: Iterator[_Chunk], text_columns: set[int]
    ) -> Iterator[_ParsedChunk]:
        """Arrow's own streaming reader uses only one core."""
        core_count = pa.cpu_count()
        with ThreadPoolExecutor(core_count) as pool:
            pending: deque[Future[_ParsedChunk]] = deque()
            for chunk in chunks:
                pending.append(pool.submit(self._parse_chunk, chunk, text_columns))
                if len(pending) > core_count:
                    yield pending.popleft().result()
            yield from (future.result() for future in pending)

    def _parse_chunk(self, chunk: _Chunk, text_columns: set[int]) -> _ParsedChunk:
        text, numbers, diagnostics = (
            self._normalize_dialect(chunk.text),
            chunk.line_numbers,
            Diagnostics(),
        )
        if not self._irregular_line.search(b"\n" + text):
            with suppress(pa.ArrowInvalid):
                batches = self._parse_cells(text, text_columns)
                if sum(len(batch.numbers) for batch in batches) == len(numbers):
                    return _ParsedChunk(
                        batches, np.arange(numbers.start, numbers.stop), diagnostics
                    )
        examples = dict(self._filter_examples(chunk._replace(text=text), diagnostics))
        batches = (
            self._parse_cells("".join(examples.values()).encode(), text_columns) if examples else []
        )
        return _ParsedChunk(batches, np.array(list(examples), np.int64), diagnostics)

    def _normalize_dialect(self, text: bytes) -> bytes:
        """Remove what Arrow has no option for. The number of lines is unchanged."""
        if self.dialect.separator == " ":
            text = b"".join([b" ".join(line.split()) + b"\n" for line in text.split(b"\n")[:-1]])
        elif b'"' in text and b' "' in text:  # Arrow takes a quote after a space for a character.
            text = self._padded_quoted_cell.sub(rb"\1\2", text)
        return re.sub(PADDING_PATTERN.encode(), b"", text) if self.dialect.is_padded else text

    def _filter_examples(
        self, chunk: _Chunk, diagnostics: Diagnostics
    ) -> Iterator[tuple[int, str]]:
        """Yield each example's line number and its text, which is repaired if Arrow needs that."""
        width, separator, first = (
            self.layout.width,
            self.dialect.separator,
            chunk.line_numbers.start,
        )
        lines = list(io.StringIO(chunk.text.decode(), newline="\n"))
        records = {
            first + record.start: record for record in iterate_records(lines, separator, width)
        }
        numbered = ((number, record.cells) for number, record in records.items())
        for number, row in self.layout.filter_examples(
            numbered, self.keeps_empty_rows, diagnostics, chunk.is_last
        ):
            record = records[number]
            if len(row) == width and record.end == record.start + 1 and not record.has_stray_quote:
                yield number, lines[record.start]
                continue
            if len(row) < self.layout.named_width or any(map(str.strip, row[width:])):
                raise InputError(
                    f"{self.table.source}, row {number}, column {min(len(row), width)}: the row "
                    f"has {len(row)} cells, and the others {width}. Correct or remove it"
                )
            text = io.StringIO()
            csv.writer(text, delimiter=separator, quoting=csv.QUOTE_ALL).writerow(
                [*row, *[""] * width][:width]
            )
            yield number, text.getvalue()

    def _parse_cells(self, text: bytes, text_columns: set[int]) -> list[Batch]:
        types = {
            str(c): pa.string() if c in text_columns else pa.float64()
            for c in range(self.layout.width)
        }
        parsed = arrow_csv.read_csv(
            pa.BufferReader(text),
            arrow_csv.ReadOptions(
                use_threads=False, block_size=len(text) + 1, column_names=list(types)
            ),
            arrow_csv.ParseOptions(
                delimiter=self.dialect.separator, newlines_in_values=b'"' in text
            ),
            arrow_csv.ConvertOptions(
                column_types=types,
                null_values=_NULL_VALUES,
                decimal_point=self.table.default_decimal or ".",
            ),
        )
        return [Batch.from_arrow(batch) for batch in parsed.to_batches()]
