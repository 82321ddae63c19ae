"""Parser for Octave's text format: comment lines that describe a variable, then its values."""

from __future__ import annotations

import math
import re

import numpy as np

from bpfast.errors import InputError

_NAME = re.compile(r"^[#%] name: *(\S+)[ \t]*$", re.MULTILINE)
_FIELD = re.compile(r"^[#%] *(\w+): *(.*?) *$", re.MULTILINE)
_COMMENT = re.compile(r"^[#%].*$", re.MULTILINE)
_REAL = re.compile(r"(global )?(bool|((float|bool|u?int\d+) )?(scalar|matrix))")


def is_octave_text(head: bytes) -> bool:
    return re.search(rb"^[#%] name: .*\s+[#%] type: ", head[:2000], re.MULTILINE) is not None


def parse_variables(text: str, source: str) -> dict[str, np.ndarray]:
    """Return the real matrices and strings, including struct fields. Other types are skipped."""
    parts = _NAME.split(text.replace("\r\n", "\n"))
    variables = {}
    strings: dict[str, list[str]] = {}
    parents: list[str] = []  # A stack with the parent struct or cell of each upcoming variable.
    for name, body in zip(parts[1::2], parts[2::2], strict=True):
        fields = dict(_FIELD.findall(body))
        if "type" not in fields:
            raise InputError(f"{source} is truncated or corrupt: {name} has no type")
        name = f"{parents.pop()}.{name}" if parents else name
        if "struct" in fields["type"] and fields.get("length", "").isdecimal():
            parents += [name] * min(int(fields["length"]), len(parts))
        elif fields["type"] == "cell":
            sizes = [fields.get(axis, "") for axis in ("rows", "columns")]
            count = math.prod(int(size) if size.isdecimal() else 0 for size in sizes)
            parents += [name] * min(count, len(parts))
        elif fields["type"].endswith("string"):  # A string, a char matrix or a cell element.
            name = name.removesuffix(".<cell-element>")
            rows = [row.rstrip() for row in re.findall(r"(?m)^# length: \d+\n(.*)", body)]
            strings.setdefault(name, []).extend(rows)
        elif "<cell-element>" not in name and _REAL.fullmatch(fields["type"]):
            try:
                variables[name] = _parse_matrix(fields, _COMMENT.sub("", body))
            except (ValueError, KeyError, OverflowError) as error:
                raise InputError(f"{source} is truncated or corrupt: in {name}, {error}") from None
    return variables | {name: np.array(rows, str) for name, rows in strings.items()}


def _parse_matrix(fields: dict[str, str], body: str) -> np.ndarray:
    tokens = re.sub(r"\bNA\b", "nan", body).split() if "NA" in body else body.split()
    order, shape = "C", [1, 1]
    if "ndims" in fields:  # The shape comes first, and the values are in column-major order.
        ndim = int(fields["ndims"])
        order, shape, tokens = "F", [int(token) for token in tokens[:ndim]], tokens[ndim:]
    elif "matrix" in fields["type"]:
        shape = [int(fields["rows"]), int(fields["columns"])]
    if len(shape) < 2 or min(shape) < 0 or len(tokens) != math.prod(shape):
        raise ValueError(f"{len(tokens):,} numbers do not fill {'x'.join(map(str, shape))}")
    values = np.array(tokens, np.float64).reshape(shape, order="F" if order == "F" else "C")
    with np.errstate(over="ignore"):
        return values.astype(np.float32) if "float" in fields["type"] else values
