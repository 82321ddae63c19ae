"""Readers for the LIBSVM and FANN text formats."""

from __future__ import annotations

import codecs
import re
from pathlib import Path

import numpy as np

from bpfast.errors import InputError
from bpfast.io.streams import open_bytes

_NUMBER = rb"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_LIBSVM_ROW = rb"[ \t]*%s(?:,\d+)*(?:[ \t]+qid:\d+)?((?:[ \t]+\d+:%s)*+)\s*(?:#.*)?" % (
    _NUMBER,
    _NUMBER,
)
_LOOSE_LIBSVM_ROW = (
    rb"[ \t]*[^\s:;,]+(?:,\d+)*(?:[ \t]+qid:\d+)?((?:[ \t]+\d+:[^\s:,;]*)*+)\s*(?:#.*)?"
)
CHUNK_BYTES = 2**24


def is_libsvm(head: bytes) -> bool:
    """Return whether most lines match. Invalid values match too, so the reader can report them."""
    if b":" not in head:
        return False
    lines = head.removeprefix(codecs.BOM_UTF8).splitlines()
    lines = [line for line in lines if line.strip() and not line.startswith(b"#")]
    # The last line may be truncated.
    lines = lines[:-1] or [line.rpartition(b" ")[0] or line for line in lines]
    matches = [re.fullmatch(_LOOSE_LIBSVM_ROW, line) for line in lines]
    valid = [match for match in matches if match]
    # A table of names and times of day, such as "a 12:30", has no numeric label.
    has_numeric_label = (
        re.match(rb"\s*" + _NUMBER + rb"[\s,]", match[0]) for match in valid if match[1]
    )
    return 2 * len(valid) > len(matches) and any(has_numeric_label)


def read_libsvm(path: Path) -> dict:
    """Return a sparse `X`, whose column j holds index j, and `y`."""
    import pyarrow as pa
    import pyarrow.compute as pc
    from scipy.sparse import csr_array

    labels, counts, indices, values, line_count = [], [], [], [], 0
    with open_bytes(path) as file:
        while chunk := file.readlines(CHUNK_BYTES):
            chunk[0] = chunk[0].removeprefix(codecs.BOM_UTF8)
            lines = pc.replace_substring_regex(
                pa.array(chunk).cast(pa.string()), r"#.*|\bqid:\d+", ""
            )
            lines = pc.ascii_trim_whitespace(lines)
            rows = pc.ascii_split_whitespace(lines.filter(pc.not_equal(lines, "")))
            try:
                labels.append(pc.list_element(rows, 0).cast(pa.float64()).to_numpy())
                pairs = pc.split_pattern(pc.list_flatten(pc.list_slice(rows, 1)), ":", max_splits=1)
                indices.append(pc.list_element(pairs, 0).cast(pa.int32()).to_numpy())
                values.append(pc.list_element(pairs, 1).cast(pa.float64()).to_numpy())
                if not (np.isfinite(values[-1]).all() and np.isfinite(labels[-1]).all()):
                    raise pa.ArrowInvalid
            except pa.ArrowInvalid:
                valid_row = re.compile(_LIBSVM_ROW.replace(rb"(?:,\d+)*", b"") + rb"|\s*(#.*)?")
                invalid_index = next(
                    n for n, line in enumerate(chunk) if not valid_row.fullmatch(line.strip())
                )
                raise InputError(
                    f"{path}, row {line_count + invalid_index + 1}: a LIBSVM row is one label and "
                    "index:value pairs, all of them finite numbers"
                ) from None
            counts.append(pc.list_value_length(rows).to_numpy() - 1)
            line_count += len(chunk)
    columns, row_offsets = np.concatenate(indices), np.cumsum(np.concatenate([[0], *counts]))
    X = csr_array(
        (np.concatenate(values), columns, row_offsets), (len(row_offsets) - 1, columns.max() + 1)
    )
    return {"X": X, "y": np.concatenate(labels)}


def is_fann(head: bytes) -> bool:
    """Return whether `head` has three counts, then alternating lines of inputs and outputs."""
    if not (header := re.match(rb"\s*(\d+)[ \t]+(\d+)[ \t]+(\d+)[ \t\r]*\n", head)):
        return False
    (row_count, input_count, output_count), lines = (
        map(int, header.groups()),
        head[header.end() :].splitlines(),
    )
    widths = [len(line.split()) for line in lines if line.strip()]
    if (
        input_count == output_count == 3
    ):  # A three-column table looks the same, so check the row count.
        return len(widths) == 2 * row_count
    return widths[:2] == [input_count, output_count]


def read_fann(path: Path) -> dict:
    with open_bytes(path) as file:
        tokens = file.read().split()
    row_count, input_count, output_count = map(int, tokens[:3])
    if len(tokens) - 3 != row_count * (input_count + output_count):
        raise InputError(
            f"{path} declares {row_count:,} examples of {input_count + output_count} numbers, "
            f"but holds {len(tokens) - 3:,} numbers"
        )
    rows = np.array(tokens[3:], float).reshape(row_count, -1)
    return {"X": rows[:, :input_count], "y": rows[:, input_count:]}
