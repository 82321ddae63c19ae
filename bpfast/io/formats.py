"""Recognition of a table's format from its first bytes, since a suffix often misleads."""

from __future__ import annotations

import re
from pathlib import Path

from bpfast.errors import InputError
from bpfast.io.options import ReadOptions
from bpfast.io.streams import read_head
from bpfast.tables.table import Table

BOM = rb"(?:\xef\xbb\xbf)?"
UNSUPPORTED_FORMATS = {
    "a Stata file": rb"<stata_dta>|[\x66-\x73][\x01\x02]\x01\0",
    "an SPSS file": rb"\$FL[23]@\(#\)|.{0,60}ASCII SPSS PORT FILE",
    "a SAS file": rb"\0{12}\xc2\xea\x81\x60|HEADER RECORD\*{7}LIB",
    "an R data file": rb"RD[ABX][23]\n|[BX]\n\0\0\0[\x02\x03]|A\n[23]\n\d{6}\n",
    "an Excel file of version 4 or older": rb"\x09[\0\x02\x04][\x04\x06]\0",
    "a Feather or Arrow file": rb"ARROW1\0\0|FEA1[\0-\x1f]",
    "an Avro file": rb"Obj\x01",
    "an ORC file": rb"ORC[\0-\x08\x0e-\x1f]|ORC\n[\0-\x08]",
    "an SQLite database": rb"SQLite format 3\0",
    "a Python pickle": rb"\x80[\x02-\x05]",
    "a PDF document": rb"%PDF-\d",
    "compressed with Zstandard, 7-Zip or RAR": rb"\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!\x1a",
    "HTML or XML": BOM + rb"\s*<(?i:!doctype|\?xml|html|table)",
}


def reject_unsupported_format(path: Path, source: str) -> None:
    head = read_head(path, 2**12)
    for description, signature in UNSUPPORTED_FORMATS.items():
        if re.match(signature, head, re.DOTALL):
            raise InputError(
                f"{source} is {description}, which bpfast does not read. Save the table as CSV"
            )


def read_table(path: Path, source: str, options: ReadOptions) -> Table:
    head = read_head(path, 2**16)
    if head.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        from bpfast.io.tabular.workbook import read_workbook

        options.reject_options(["encoding"], f"{source}, which is a workbook")
        return read_workbook(path, source, options)
    options.reject_options(["sheet"], f"{source}, which is not a workbook")
    if re.match(rb"PAR1(?![ -~\t\r\n]{4})", head):  # A header row may start with PAR1 too.
        from bpfast.io.tabular.parquet import read_parquet as read_named_columns

        options.reject_options(["encoding"], f"{source}, which is Parquet")
    elif re.search(rb"(?im)^" + BOM + rb"[ \t]*@relation\s", head):
        from bpfast.io.tabular.arff import read_arff as read_named_columns
    elif re.match(BOM + rb'\s*(\[\s*[\[{]|\{\s*"[^"]*"\s*:)', head):
        from bpfast.io.tabular.json_records import read_json as read_named_columns
    else:
        from bpfast.io.tabular.delimited import read_delimited

        return read_delimited(path, source, options)
    if options.header is False:
        options.reject_options(["header"], f"{source}, whose format names its columns")
    return read_named_columns(path, source, options)
