"""`Dataset`: examples as the user gave them, or as a reader found them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from bpfast.arrays.samples import Inputs, Matrix
from bpfast.diagnostics import Diagnostics
from bpfast.preprocessing.feature_table import FeatureTable
from bpfast.preprocessing.images import ImageSpec
from bpfast.preprocessing.schema import Schema


@dataclass(eq=False)
class Dataset:
    """Examples that `read` returned. It unpacks as `X, y`, and `train` also takes it whole.

    A table stays columns until `X` is first used.

    Examples
    --------
    >>> import pathlib, tempfile, bpfast
    >>> path = pathlib.Path(tempfile.mkdtemp(), "pets.csv")
    >>> _ = path.write_text("id,weight,label\\n1,4.2,cat\\n2,31.5,dog\\n")
    >>> data = bpfast.read(path)
    >>> data.X.shape, data.y.tolist(), data.notes
    ((2, 1), ['cat', 'dog'], ["Left out column 'id': an ID."])
    """

    features: Matrix | FeatureTable
    y: np.ndarray | None
    source: str = "X"
    label: str | int | list[str | int] | None = None  # The target's column or variable.
    label_source: str | None = None  # The same as text, such as "column 'class'".
    schema: Schema | None = None
    picture: ImageSpec | None = None
    first_index: int | None = None  # Whether a LIBSVM file counts features from 0 or 1.
    ids: Mapping[str, Callable[[], Sequence[str]]] = field(default_factory=dict)  # Read on demand.
    positions: np.ndarray | None = None  # Each example's index in the file, skipped rows included.
    rows: np.ndarray | None = None  # Each example's row number, as an editor counts rows.
    weights: np.ndarray | None = None
    has_declared_classes: bool = False  # Whether the container says that `y` is categorical.
    diagnostics: Diagnostics = field(default_factory=Diagnostics)
    _matrix: np.ndarray | None = field(default=None, init=False)

    @property
    def X(self) -> Matrix:
        """The feature matrix, with a row for each example."""
        if not isinstance(self.features, FeatureTable):
            return self.features
        if self._matrix is None:
            self._matrix = self.features.build_matrix()
        return self._matrix

    @X.setter
    def X(self, X: Matrix) -> None:
        self.features = X

    @property
    def notes(self) -> list[str]:
        """What the reader imputed, skipped or left out."""
        return self.diagnostics.format_notes()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.features.shape

    def get_features(self, schema: Schema | None) -> Inputs | FeatureTable:
        """Return `X`, unless it is encoded by a schema other than `schema`. Then the columns."""
        return self.X if schema is None or schema == self.schema else self.features

    def __iter__(self) -> Iterator:
        return iter((self.X, self.y))

    def __sizeof__(self) -> int:  # Dask moves a task to its data only if it knows the data's size.
        if isinstance(self.features, FeatureTable):
            return 8 * self.shape[0] * self.shape[1]
        return getattr(self.features, "nbytes", 0)

    def __repr__(self) -> str:
        return f"<bpfast.Dataset {self.shape[0]:,} x {self.shape[1]:,} from {self.source}>"
