"""The options of the readers."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bpfast.errors import InputError, format_option
from bpfast.preprocessing.images import ImageSpec
from bpfast.preprocessing.preprocessor import Preprocessor
from bpfast.preprocessing.schema import Schema


class InputSpec(NamedTuple):
    """What a model was trained on. Every field is None for training data."""

    feature_count: int | None = None
    schema: Schema | None = None
    classes: np.ndarray | None = None
    image_spec: ImageSpec | None = None
    first_index: int | None = None  # Of LIBSVM files.

    @classmethod
    def from_preprocessor(cls, preprocessor: Preprocessor | None) -> InputSpec:
        if preprocessor is None:
            return cls()
        return cls(
            preprocessor.width,
            preprocessor.schema,
            preprocessor.targets.classes,
            preprocessor.image_spec,
            preprocessor.first_index,
        )


class ReadOptions(NamedTuple):
    """The keywords of `read`, and what the examples are needed for."""

    target: Sequence[str | int] = ()
    target_file: Path | None = None
    ignore: Sequence[str | int] = ()
    keep: Sequence[str | int] = ()
    decimal: str | None = None
    header: bool | None = None
    missing: Sequence[str] = ()
    sheet: str | None = None
    encoding: str | None = None
    expected: InputSpec = InputSpec()
    requires_targets: bool = True  # If the file has targets, a row without one is then skipped.
    prefers_test_set: bool = False  # For a file that holds both a training set and a test set.

    @property
    def sentinels(self) -> tuple[str, ...]:
        """The values that mean missing: the model's, and the user's."""
        known = self.expected.schema.sentinels if self.expected.schema else ()
        return tuple(dict.fromkeys(filter(None, (*known, *self.missing))))

    def reject_options(self, names: Sequence[str], description: str) -> None:
        """Raise an error if any of `names` is given, as it has no effect on `description`."""
        for name in names:
            value = getattr(self, name)
            if value is not None and (not isinstance(value, list | tuple) or any(map(str, value))):
                raise InputError(f"{format_option(name)} has no effect on {description}")
