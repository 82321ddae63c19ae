"""Inference of a delimited file's separator from its first lines."""

from __future__ import annotations

import re
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple

from bpfast.errors import EmptyDataError, InputError, format_option
from bpfast.io.streams import open_text, read_head
from bpfast.io.tabular.layout import find_usual_width, is_comment_or_blank
from bpfast.io.tabular.records import iterate_records
from bpfast.tables import cells

SEPARATORS = "\t;|, "  # In order of preference, where several fit.
SAMPLE_LINES, MIN_SAMPLE_LINES, SAMPLE_CHARACTERS = 200, 20, 2**18
MAX_CONTROL_CHARACTERS = 20  # In the first 2,000 characters of a text file.
# A spreadsheet that has read a file as CSV by mistake saves it with commas at the end of each line.
PADDING_PATTERN = r"(?m),+(?=\r?$)"


class Dialect(NamedTuple):
    separator: str
    is_padded: bool


def read_first_lines(path: Path, source: str, encoding: str) -> list[str]:
    head = read_head(path, 2000).decode(encoding, "replace")
    if len(re.findall(r"[\0-\x08\x0e-\x1a]", head)) > MAX_CONTROL_CHARACTERS:
        raise InputError(
            f"{source} is not in a format that bpfast reads, or it is truncated. If it is text, "
            f"name its encoding with {format_option('encoding')}"
        )
    with open_text(path, encoding) as file:
        lines = list(islice(file, MIN_SAMPLE_LINES))
        lines += (
            file.readlines(SAMPLE_CHARACTERS) if sum(map(len, lines)) < SAMPLE_CHARACTERS else []
        )
        line_count, is_quote_open = 0, False
        for line_count, line in enumerate(lines, 1):  # Do not end inside a quoted cell.
            is_quote_open ^= line.count('"') % 2 == 1
            if line_count >= SAMPLE_LINES and not is_quote_open:
                break
        lines = lines[:line_count]
    if all(is_comment_or_blank(re.split(r'[\t;|,"\r\n]', line)) for line in lines):
        raise EmptyDataError(f"{source} has no examples")
    return lines


def infer_dialect(lines: list[str]) -> Dialect:
    text = "".join(lines)
    candidates = [separator for separator in SEPARATORS if separator == "\t" or separator in text]
    if (
        "," not in lines[0]
        and lines[1:]
        and all(cells.is_number(line.strip()) for line in lines[1:])
    ):
        candidates = [";"]  # It has one column, and any commas are decimal marks.
    scores = {separator: _score_separator(lines, separator) for separator in candidates}
    separator = max(candidates, key=scores.__getitem__)
    if separator == " " and "\t" in scores and scores["\t"][:2] == scores[" "][:2]:
        rows = (line.rstrip("\r\n").split("\t") for line in lines)
        if any(len(row) > 1 and "" in row for row in rows):
            separator = "\t"  # Only tabs can mark an empty cell.
    is_padded = separator != "," and any(re.search(",,\r?$", line) for line in lines[:5])
    return Dialect(separator, is_padded)


class _Score(NamedTuple):
    is_consistent: bool
    negative_misfit_count: int
    number_count: int


def _score_separator(lines: list[str], separator: str) -> _Score:
    """The correct separator splits the rows to one length, and leaves numbers whole."""
    line_count = 20 if len(lines[-1]) > 1000 else 60
    records = takewhile(lambda record: record.start < line_count, iterate_records(lines, separator))
    if not (content := [record for record in records if not is_comment_or_blank(record.cells)]):
        return _Score(False, -len(lines), 0)
    width, fraction = find_usual_width([record.cells for record in content])
    number_count = sum(
        cells.is_number(c.strip()) for record in content[-5:] for c in record.cells[:50]
    )
    misfit_lines = (min(r.end, line_count) - r.start for r in content if len(r.cells) != width)
    return _Score(width > 1 and fraction >= 0.5, -sum(misfit_lines), number_count)
