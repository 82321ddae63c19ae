"""Concatenation of the examples in several files of arrays."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import numpy as np

from bpfast.arrays.samples import is_sparse
from bpfast.datasets.dataset import Dataset
from bpfast.diagnostics import Diagnostics
from bpfast.errors import InputError
from bpfast.system.limits import SpillingAllocator


def concatenate_datasets(source: str, datasets: Sequence[Dataset]) -> Dataset:
    matrices = [data.X for data in datasets]
    feature_counts = {X.shape[1] for X in matrices}
    if any(map(is_sparse, matrices)):
        from scipy import sparse

        if len({data.first_index for data in datasets}) > 1:
            raise InputError(
                f"only some of {source} use the index 0. Concatenate them into one file"
            )
        blocks = [sparse.csr_array(X) for X in matrices]
        for block in blocks:
            block.resize((block.shape[0], max(feature_counts)))
        X = sparse.vstack(blocks)
    elif len(feature_counts) > 1:
        raise InputError(f"{source} differ in their number of inputs: {sorted(feature_counts)}")
    else:
        shape = sum(map(len, matrices)), feature_counts.pop()
        X = SpillingAllocator().allocate_array(shape, np.result_type(*matrices))
        np.concatenate(matrices, out=X)
    targets, first = [data.y for data in datasets if data.y is not None], datasets[0]
    return Dataset(
        X,
        np.concatenate(targets) if len(targets) == len(datasets) else None,
        source,
        first.label,
        first.label_source,
        picture=first.picture,
        first_index=first.first_index,
        diagnostics=reduce(Diagnostics.merge, (data.diagnostics for data in datasets)),
    )
