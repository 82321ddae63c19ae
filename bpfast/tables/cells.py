"""Classification and parsing of a cell's text: a missing value, a number, a date or a string."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import pyarrow as pa

# What pandas reads as missing, and a spreadsheet's error values, which a workbook reads as missing.
MISSING_STRINGS = frozenset(
    {"", "?", "NA", "N/A", "n/a", "NaN", "nan", "-NaN", "-nan", "NULL", "null", "None", "<NA>"}
    | {"#N/A", "#NA", "#N/A N/A", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"}
    | {"#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!"}
)
# The additional strings could be categories, but in a numeric column they are missing values.
MISSING_NUMBER_STRINGS = MISSING_STRINGS | {
    *("-", "--", "–", "—", ".", "na", "NAN", "none", "Null", "missing")
}

_CURRENCY = r"(?:(?:US|[ACR])?[$€£¥₹₩₽₺₪¢]|USD|EUR|GBP|CHF|JPY|INR|CAD|AUD|kr\.?|zł)"
_SPACES = " \u00a0\u202f\u2009"
_DECORATION = rf"{_CURRENCY}|[%'’{_SPACES}]"
_MINUS = "[-−–]"


def _build_number_pattern(decimal: str) -> str:
    """The pattern is valid both for Python's `re` and for Arrow's RE2."""
    point, group = (r"\.", ",") if decimal == "." else (",", ".")
    grouped = rf"[1-9][0-9]{{0,2}}(?:(?:,[0-9]{{2}})*[{group}'’{_SPACES}][0-9]{{3}})+"
    digits = rf"(?:(?:{grouped}|[0-9]+)(?:{point}[0-9]*)?|{point}[0-9]+)(?:[eE][-+]?[0-9]+)?"
    spaces, sign = f"[{_SPACES}]*", rf"(?:{_MINUS}|\+)"
    amount = rf"(?:{_CURRENCY}{spaces})?{digits}(?:{spaces}(?:{_CURRENCY}|%))?"
    return rf"^(?:(?:{_CURRENCY}{spaces})?(?:{sign}?{amount}|\({amount}\))|{amount}{_MINUS})$"


_NUMBER_PATTERNS = {decimal: re.compile(_build_number_pattern(decimal)) for decimal in ".,"}
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE_PATTERN = re.compile(
    rf"(?:[a-z]{{3,9}},? )?(?:\d{{1,4}}([-/.])\d{{1,2}}\1\d{{1,4}}|(?:19|20)\d\d[-/][01]\d$"
    rf"|\d{{1,2}}[-. ]+{_MONTH}[-, ]+\d\d|{_MONTH}[- ]\d{{1,4}}\b|\d{{1,2}}:\d\d)",
    re.IGNORECASE,
)
# Only a number such as 1,234 or 1.234 is valid with either decimal mark.
AMBIGUOUS_NUMBER_PATTERN = r"^[^0-9.,]*[1-9][0-9]{0,2}[.,][0-9]{3}[^0-9.,]*$"
_UNIT_PATTERN = re.compile(r"(.*[0-9]) ?([^\W\d_][^\s.,]{0,7}(?: [^\W\d_]+)?\.?|° ?[CF]?)")
_QUALIFIER_PATTERN = re.compile(r"^(?:[<>]=?|[≤≥~≈]) ?|\+$")
_INVISIBLE_PATTERN = re.compile(r"\x1b\[[0-9;]*m|[\x00\ufeff\u200b]")


def is_number(cell: str) -> bool:
    return bool(_NUMBER_PATTERNS["."].match(cell) or _NUMBER_PATTERNS[","].match(cell))


def is_date(cell: str) -> bool:
    return _DATE_PATTERN.match(cell) is not None


def is_placeholder(cell: str) -> bool:
    """Return whether `cell` holds no value at all, as "n.d." and "null m2" do."""
    return re.search(r"\d", cell) is None or cell.partition(" ")[0] in MISSING_STRINGS


def strip_qualifier(cell: str) -> str:
    """Reduce a censored or approximate value, such as "<0.5" or "3+", to its number."""
    return _QUALIFIER_PATTERN.sub("", cell)


def find_unit(cell: str) -> str | None:
    """Return the unit after a number, such as the "kg" of "60.8 kg"."""
    match = _UNIT_PATTERN.fullmatch(cell)
    return match[2] if match and is_number(match[1]) else None


def find_decimal_marks(cells: Iterable[str]) -> set[str]:
    """Return each mark that some cell requires. "1,234" requires neither."""
    marks: set[str] = set()
    for cell in cells:
        # Once the point is in `marks`, a cell with one point and no comma adds nothing.
        max_point_count = 1 if "." in marks else 0
        if "," in cell or cell.count(".") > max_point_count:
            valid_marks = [mark for mark in ".," if _NUMBER_PATTERNS[mark].match(cell)]
            if len(valid_marks) == 1:
                marks.update(valid_marks)
    return marks


def clean_text(cell: str) -> str:
    """Remove invisible differences: extra spaces, escape codes and decomposed accents."""
    return " ".join(unicodedata.normalize("NFC", _INVISIBLE_PATTERN.sub("", cell)).split())


def format_number(number: float) -> str:
    return "" if number != number else repr(number).removesuffix(".0")


def search_strings(strings: pa.Array, pattern: str) -> np.ndarray:
    """Return a mask of the `strings` that contain the regular expression `pattern`."""
    import pyarrow.compute as pc

    return pc.match_substring_regex(strings, pattern).to_numpy(zero_copy_only=False)


def parse_numbers(strings: pa.Array, decimal: str) -> np.ndarray:
    """Parse `strings` with the decimal mark `decimal`. One that is not a number gives NaN."""
    import pyarrow.compute as pc

    is_valid = search_strings(strings, _NUMBER_PATTERNS[decimal].pattern)
    valid = strings.filter(is_valid)
    group = "," if decimal == "." else r"\."
    digits = pc.replace_substring_regex(valid, f"{_DECORATION}|{group}|[()]", "")
    digits = pc.replace_substring_regex(digits, rf"^(?:{_MINUS}|\+)|{_MINUS}$", "")
    magnitudes = pc.replace_substring(digits, ",", ".").cast("float64").to_numpy()
    is_negative = search_strings(valid, rf"^[^0-9]*{_MINUS}|\(|{_MINUS}$")
    numbers = np.full(len(strings), np.nan)
    numbers[is_valid] = np.where(is_negative, -magnitudes, magnitudes)
    return numbers


def parse_numeric_sentinels(sentinels: Iterable[str]) -> list[float]:
    """Return the numbers that mean missing, each also as a float32 column would hold it."""
    pattern = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
    numbers = [float(text) for text in sentinels if re.fullmatch(pattern, text)]
    with np.errstate(over="ignore"):
        rounded = np.array(numbers).astype(np.float32).tolist()
    return list(dict.fromkeys([*numbers, *filter(math.isfinite, rounded)]))
