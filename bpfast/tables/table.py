"""`Table`: named columns of numbers or of text, from any file or data frame."""

from __future__ import annotations

import copy
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from bpfast.arrays.labels import normalize_name
from bpfast.diagnostics import Diagnostics
from bpfast.errors import InputError
from bpfast.system.limits import SpillingAllocator
from bpfast.tables import cells
from bpfast.text import join_truncated

if TYPE_CHECKING:
    import pyarrow as pa

SAMPLE_SIZE = 2000  # This many cells suffice to infer a column's type.
ID_NAME_PATTERN = re.compile(
    r"(?i:^(|#|no\.?|nr\.?|idx|index|key|uuid|row[ _.]?(names?|id|num(ber)?|no)?|unnamed: \d+"
    r"|__index_level_\d+__|serial( no\.?| number)?|s\.? ?no\.?)$|(^|[\W_])id$|^id[\W_])"
    r"|[a-z]I[dD]$|(?i:^(customer|user|passenger|patient|sample|record|image|order|item)id$)"
)


class DictionaryColumn(NamedTuple):
    """A column as its distinct strings, and the index of each row's string."""

    values: pa.Array  # Stripped of surrounding whitespace and single quotes.
    indices: np.ndarray


class ParsedColumn(NamedTuple):
    """A column as numbers. The dictionaries map a string to the first row that holds it."""

    values: np.ndarray  # NaN where a value is missing.
    placeholders: dict[str, int]  # Strings such as "n.d.", which were read as missing.
    qualified: dict[str, int]  # Strings such as "<0.5", which were read as their number.


class Batch(NamedTuple):
    """Consecutive rows: the numeric columns as a matrix, and the text columns by their index."""

    numbers: np.ndarray
    text: dict[int, pa.Array]

    @classmethod
    def from_arrow(cls, batch: pa.RecordBatch) -> Batch:
        """Each column of `batch` must be float64 or string."""
        import pyarrow as pa

        float64, types = pa.float64(), batch.schema.types
        text = {index: batch.column(index) for index, kind in enumerate(types) if kind != float64}
        if text:
            batch = batch.select([index for index in range(len(types)) if index not in text])
        if not (batch.num_columns and batch.num_rows):
            return cls(np.empty((batch.num_rows, batch.num_columns)), text)
        return cls(batch.to_tensor(null_to_nan=True).to_numpy(), text)


class Declarations(NamedTuple):
    """The columns that the file format or the frame's dtypes declare to be of some kind."""

    categorical: set[int]
    boolean: set[int]  # Stored as the numbers 0 and 1.
    nested: set[int]  # Lists or bytes, whose values are not stored.
    identifiers: set[int]
    targets: set[int]


class Table:
    """Numeric columns are stored in row-major blocks, with NaN for a missing value.

    Text columns are Arrow arrays, with "" for a missing value. A `column` argument is an index
    into `names`.
    """

    def __init__(self, source: str, names: Sequence[str] | None, column_count: int) -> None:
        self.source, self.has_header = source, names is not None
        self.names = list(map(str, range(column_count))) if names is None else clean_names(names)
        self.blocks: list[np.ndarray] = []
        self.block_indices: dict[int, int] = {}  # The index in a block of each numeric column.
        self.text: dict[int, pa.ChunkedArray] = {}
        self.example_indices = np.empty(0, np.int64)  # Of each row, before any was dropped.
        self.row_numbers: np.ndarray | None = None  # Of each example, as an editor counts rows.
        self.file_starts: dict[int, str] = {}  # Each concatenated file, by its first example.
        self.forced_decimal: str | None = None  # The decimal mark of every ambiguous number.
        self.default_decimal: str | None = None  # The decimal mark of the file's first rows.
        self.is_target_last = False  # Whether the format's convention puts the target last.
        self.declared = Declarations(set(), set(), set(), set(), set())
        self.sentinels: tuple[str, ...] = ()  # The user's codes for a missing value.
        self.diagnostics = Diagnostics()
        self.parsed_columns: dict[tuple, ParsedColumn] = {}  # By column and number format.
        self._dictionaries: dict[int, DictionaryColumn] = {}

    @classmethod
    def from_matrix(
        cls, source: str, matrix: np.ndarray, names: Sequence[str] | None = None
    ) -> Table:
        table = cls(source, names, matrix.shape[1])
        table.blocks, table.example_indices = [matrix], np.arange(len(matrix))
        table.block_indices = {column: column for column in range(matrix.shape[1])}
        return table

    def load_batches(self, batches: Iterable[Batch]) -> None:
        import pyarrow as pa

        chunks: dict[int, list[pa.Array]] = {}
        allocator, self.blocks = SpillingAllocator(), []
        for batch in batches:
            self.blocks.append(allocator.copy_array(batch.numbers))
            for column, strings in batch.text.items():
                chunks.setdefault(column, []).append(strings)
        self.text = {column: pa.chunked_array(arrays) for column, arrays in chunks.items()}
        numeric = (column for column in range(len(self.names)) if column not in chunks)
        self.block_indices = {column: index for index, column in enumerate(numeric)}
        self.example_indices = np.arange(sum(map(len, self.blocks)))

    def append_constant_column(self, name: str, value: str) -> None:
        """It is skipped if the table has no header, or has that column already."""
        import pyarrow as pa

        if self.has_header and name not in self.names:
            self.text[len(self.names)] = pa.chunked_array([pa.repeat(value, len(self))])
            self.names.append(name)

    def __sizeof__(self) -> int:  # Dask moves a task to its data only if it knows the data's size.
        return 8 * len(self) * len(self.names)

    def __len__(self) -> int:
        return len(self.example_indices)

    def copy_without_caches(self) -> Table:
        table = copy.copy(self)
        table.blocks, table.diagnostics = list(self.blocks), Diagnostics().merge(self.diagnostics)
        table.parsed_columns, table._dictionaries = {}, {}
        return table

    def select_rows(self, mask: np.ndarray) -> Table:
        if mask.all():
            return self
        table, allocator, start = self.copy_without_caches(), SpillingAllocator(), 0
        table.blocks = []
        for block in self.blocks:
            if (block_mask := mask[start : start + len(block)]).all():
                table.blocks.append(block)
            elif block_mask.any() or not (table.blocks or mask.any()):
                table.blocks.append(allocator.copy_array(block[block_mask]))
            start += len(block)
        table.text = {column: strings.filter(mask) for column, strings in self.text.items()}
        table.example_indices = self.example_indices[mask]
        return table

    def drop_rows(self, mask: np.ndarray, note_template: str) -> Table:
        """Return the table without the rows in `mask`, and with a note that names them."""
        table, rows = self.select_rows(~mask), np.flatnonzero(mask)
        table.diagnostics.add(note_template, map(self.describe_row, rows[:9]), len(rows))
        return table

    def mask_sentinels(self, sentinels: Sequence[str]) -> Table:
        """Return the table with a missing value in each cell that holds one of `sentinels`."""
        if set(sentinels) <= set(self.sentinels):
            return self
        table = self.copy_without_caches()
        table.sentinels = tuple(dict.fromkeys([*self.sentinels, *sentinels]))
        if numbers := cells.parse_numeric_sentinels(sentinels):
            allocator = SpillingAllocator()
            masked = (np.where(np.isin(block, numbers), np.nan, block) for block in self.blocks)
            table.blocks = [allocator.copy_array(block) for block in masked]
        return table

    def get_stored_numbers(self, column: int) -> np.ndarray:
        """Return a column that is stored in the blocks."""
        index = self.block_indices[column]
        return np.concatenate([block[:, index] for block in self.blocks], dtype=float)

    def get_dictionary(self, column: int) -> DictionaryColumn:
        """Return any column as dictionary-encoded text."""
        if column not in self._dictionaries:
            import pyarrow as pa

            if column in self.block_indices:
                numbers, indices = np.unique(self.get_stored_numbers(column), return_inverse=True)
                strings = [cells.format_number(number) for number in numbers.tolist()]
                if column in self.declared.boolean:
                    strings = [{"0": "false", "1": "true"}.get(text, text) for text in strings]
                values = pa.array(strings, pa.string())
            else:
                encoded = self.text[column].dictionary_encode().combine_chunks()
                values, indices = self._strip_cells(encoded.dictionary), encoded.indices.to_numpy()
            self._dictionaries[column] = DictionaryColumn(values, indices)
        return self._dictionaries[column]

    def sample_cells(self, column: int) -> list[str]:
        """Return cells from the start, the middle and the end of a text column."""
        import pyarrow as pa

        strings, run_length = self.text[column], SAMPLE_SIZE // 3
        if len(strings) > SAMPLE_SIZE:
            starts = 0, len(strings) // 2, len(strings) - run_length
            runs = (strings.slice(start, run_length) for start in starts)
            strings = pa.chunked_array([chunk for run in runs for chunk in run.chunks])
        return self._strip_cells(strings).to_pylist()

    def _strip_cells(self, strings: pa.Array) -> pa.Array:
        import pyarrow as pa
        import pyarrow.compute as pc

        strings = pc.utf8_trim_whitespace(strings)
        if pc.any(pc.starts_with(strings, "'")).as_py():
            strings = pc.replace_substring_regex(strings, "^'(.*)'$", r"\1")
        if self.sentinels:
            strings = pc.if_else(pc.is_in(strings, pa.array(self.sentinels)), "", strings)
        return strings

    def list_cells(self, column: int) -> list[str]:
        dictionary = self.get_dictionary(column)
        return dictionary.values.take(dictionary.indices).to_pylist()

    def find_missing_cells(self, column: int, missing_strings: Collection[str]) -> np.ndarray:
        """Return a mask of the rows that hold NaN, or one of `missing_strings`."""
        if column in self.block_indices:
            return np.isnan(self.get_stored_numbers(column))
        values, indices = self.get_dictionary(column)
        return np.array([text in missing_strings for text in values.to_pylist()], bool)[indices]

    def has_id_name(self, column: int) -> bool:
        return self.has_header and ID_NAME_PATTERN.search(self.names[column]) is not None

    def quote_name(self, column: int) -> str:
        return repr(self.names[column]) if self.has_header else str(column)

    def describe_column(self, column: int) -> str:
        return f"column {self.quote_name(column)}"

    def describe_row(self, row: int) -> str:
        index = self.example_indices[row]
        text = f"example {index}" if self.row_numbers is None else f"row {self.row_numbers[index]}"
        files = [name for start, name in self.file_starts.items() if start <= index]
        return f"{text} of {files[-1]}" if files else text

    def describe_cell(self, row: int, column: int) -> str:
        return f"{self.source}, {self.describe_row(row)}, {self.describe_column(column)}"

    def find_column(self, name: str) -> int | None:
        return find_name(self.names, name)

    def require_columns(self, names: Sequence[str]) -> list[int]:
        """Return the index of each of `names`, which a model or another partition has."""
        exact = {name: column for column, name in enumerate(self.names)}
        found = {name: exact[name] if name in exact else self.find_column(name) for name in names}
        if absent := [repr(name) for name, column in found.items() if column is None]:
            raise InputError(
                f"{self.source} lacks columns of the training data: {join_truncated(absent)}"
            )
        columns = [column for column in found.values() if column is not None]
        for column, count in Counter(columns).most_common(1):
            if count > 1:
                rivals = join_truncated(repr(name) for name in names if found[name] == column)
                raise InputError(f"{self.source} has only one of the columns {rivals}")
        return columns


def normalize_column_name(name: str) -> str:
    """A reader strips "# " from a header as a comment mark, so names also match without it."""
    return normalize_name(name.removeprefix("# "))


def find_name(names: Sequence[str], name: str) -> int | None:
    """Return the index of `name`, or else of the only name that equals it after normalisation."""
    if name in names:
        return names.index(name)
    key = normalize_column_name(name)
    matches = [index for index, each in enumerate(names) if normalize_column_name(each) == key]
    return matches[0] if len(matches) == 1 else None


def clean_names(raw_names: Sequence[str]) -> list[str]:
    """Clean each name, unless that would merge distinct names. Number repeats, as pandas does."""
    cleaned = {raw: re.sub("^'(.*)'$", r"\1", cells.clean_text(raw)) for raw in raw_names}
    spelling_counts, repeat_counts = Counter(cleaned.values()), Counter[str]()
    names: dict[str, None] = {}
    for raw in raw_names:
        name = stem = raw if cleaned[raw] and spelling_counts[cleaned[raw]] > 1 else cleaned[raw]
        while name in names:
            repeat_counts[stem] += 1
            name = f"{stem}.{repeat_counts[stem]}"
        names[name] = None
    return list(names)
