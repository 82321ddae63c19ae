"""Weka's ARFF: declared attributes, then dense or sparse rows. KEEL and MEKA declare targets."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np

from bpfast.errors import EmptyDataError, InputError
from bpfast.io.options import ReadOptions
from bpfast.io.streams import read_text
from bpfast.system.limits import require_memory
from bpfast.tables.arrow import load_rows
from bpfast.tables.table import Table

# As in Weka, both commas and spaces separate tokens, and % starts a comment.
_TOKEN_PATTERN = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|%.*|[{}]|[^\s,{}%]+""")
_TYPE_PATTERN = re.compile(r"(?i)(numeric|real|integer)\b|\{|string|date")


def _split_tokens(line: str) -> list[str]:
    tokens = _TOKEN_PATTERN.findall(line)
    return tokens[:-1] if tokens and tokens[-1].startswith("%") else tokens


def _unquote_token(token: str) -> str:
    is_quoted = len(token) > 1 and token[0] == token[-1] and token[0] in "'\""
    return re.sub(r"\\(.)", r"\1", token[1:-1]) if is_quoted else token


def read_arff(path: Path, source: str, options: ReadOptions) -> Table:
    lines = enumerate(read_text(path, options.encoding).splitlines(), 1)
    names: list[str] = []
    defaults: list[str | float] = []  # The value of each attribute that a sparse row omits.
    nominal_columns, target_names, label_count = set(), [], 0
    for number, line in lines:
        keyword, *tokens = _split_tokens(line) or [""]
        if (keyword := keyword.lower()) == "@data":
            break
        if keyword in ("@output", "@outputs"):
            target_names = [_unquote_token(token) for token in tokens]
        elif keyword == "@relation" and (match := re.search(r":.*-C (-?\d+)", line)):
            label_count = int(match[1])  # That many first attributes, or last ones if negative.
        elif keyword == "@attribute":
            if len(tokens) < 2 or not (match := _TYPE_PATTERN.match(tokens[1])):
                raise InputError(f"{source}, row {number}: bpfast does not read such an attribute")
            if tokens[1] == "{":
                nominal_columns.add(len(names))
                defaults.append(_unquote_token(tokens[2]))
            else:
                defaults.append(0.0 if match[1] else "")
            names.append(_unquote_token(tokens[0]))
    body, rows = [(number, line) for number, line in lines if line.strip()], {}
    require_memory(40 * len(body) * len(names), source)
    for number, line in body:
        try:
            if tokens := _split_tokens(line):
                rows[number] = _parse_row(tokens, defaults)
        except (ValueError, IndexError) as error:
            raise InputError(f"{source}, row {number}: {error}. Correct or remove it") from None
    if not rows:
        raise EmptyDataError(f"{source} has a header, but no examples")
    target_names += names[:label_count] if label_count >= 0 else names[label_count:]
    table = Table(source, names, len(names))
    table.declared.categorical.update(nominal_columns)
    table.declared.targets.update(i for i, name in enumerate(names) if name in target_names)
    table.default_decimal, table.is_target_last = ".", True
    load_rows(table, list(rows.values()))
    table.row_numbers = np.array(list(rows))
    return table


def _parse_row(tokens: list[str], defaults: list[str | float]) -> list[str | float | None]:
    if len(tokens) > 3 and tokens[-3] == "{":
        raise ValueError("it has a weight, which bpfast takes only as sample_weight in Python")
    if tokens[0] == "{":
        cells = dict(zip(map(int, tokens[1:-1:2]), tokens[2:-1:2], strict=True))
    elif len(tokens) == len(defaults):
        cells = dict(enumerate(tokens))
    else:
        raise ValueError(
            f"the row has {len(tokens)} cells, and there are {len(defaults)} attributes"
        )
    row: list[str | float | None] = list(defaults)
    for column, token in cells.items():
        parse = float if isinstance(defaults[column], float) else str
        row[column] = None if token in ("?", "<null>") else parse(_unquote_token(token))
    return row
