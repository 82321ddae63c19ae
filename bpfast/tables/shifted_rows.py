"""Detection of rows in which a doubled separator has moved cells one column to the right."""

from __future__ import annotations

import numpy as np

from bpfast.errors import InputError
from bpfast.tables.table import Table
from bpfast.text import join_truncated


def reject_shifted_rows(table: Table) -> None:
    """A separator at the end of each row leaves a spare column, so a shifted row is not too long.

    Such rows are the only ones that fill the spare column, and each has an empty cell before it.
    """
    last = len(table.names) - 1
    if last < 2 or (table.has_header and table.names[last]):
        return
    is_shifted = ~table.find_missing_cells(last, {""})
    if not 0 < is_shifted.mean() < 0.5:
        return
    has_empty_cell = np.any(
        [table.find_missing_cells(column, {""}) for column in range(last)], axis=0
    )
    if has_empty_cell[is_shifted].all() and has_empty_cell[~is_shifted].mean() < 0.2:
        rows = join_truncated(map(table.describe_row, np.flatnonzero(is_shifted)[:9]))
        raise InputError(
            f"{table.source}: the cells seem to be shifted one column to the right, as by a "
            f"doubled separator, in {rows}. Correct or remove those rows"
        )
