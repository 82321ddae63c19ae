"""`TargetEncoder`: the mapping between a user's `y` and a network's outputs."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum

import numpy as np
from numpy.typing import ArrayLike

from bpfast.arrays.labels import UNKNOWN, match_labels
from bpfast.arrays.samples import Scaling
from bpfast.arrays.validation import to_numeric_array, validate_y
from bpfast.errors import InputError
from bpfast.network import Network, Output
from bpfast.text import join_truncated

MAX_ARBITRARY_CLASSES = 10  # Up to this many repeated integers of any value are classes.
MAX_NUMBERED_CLASSES = 1000  # Up to this many consecutive integers from 0 or 1 are classes.
REGRESSION_OUTPUTS = (Output.IDENTITY, Output.EXP)


class TargetType(StrEnum):
    """The structure of `y`. The values are stored in model files."""

    MULTICLASS = "labels"  # One label for each example.
    ONE_HOT = "one-hot"  # A column for each class, exactly one of them set.
    MULTILABEL = "multilabel"  # A column for each label, any of them set.
    CONTINUOUS = "values"


@dataclass(frozen=True, eq=False)
class TargetEncoder:
    target_type: TargetType
    output_count: int
    classes: np.ndarray | None = None  # The label of each output, for MULTICLASS.
    scaling: Scaling | None = None  # For CONTINUOUS.

    @property
    def is_regression(self) -> bool:
        return self.target_type is TargetType.CONTINUOUS

    @property
    def is_single_label(self) -> bool:
        return self.target_type in (TargetType.MULTICLASS, TargetType.ONE_HOT)

    @property
    def task(self) -> str:
        return "regress" if self.is_regression else "classify"

    def encode(self, y: np.ndarray) -> np.ndarray:
        """Return class indices, with UNKNOWN for a new label; or a matrix of target outputs."""
        if self.classes is not None:
            if y.ndim != 1:
                raise InputError(f"y must have one label for each example, not shape {y.shape}")
            return match_labels(y, self.classes)
        matrix = to_numeric_array(y, "y").reshape(len(y), -1)
        if matrix.shape[1] != self.output_count:
            raise InputError(
                f"the network has {self.output_count} outputs, but y's shape is {y.shape}"
            )
        return matrix if self.scaling is None else self.scaling.transform(matrix)

    def encode_known(self, y: np.ndarray) -> np.ndarray:
        """Like `encode`, but raise an error for a label that is not among `classes`."""
        encoded = self.encode(y)
        if encoded.ndim == 1 and encoded.min() == UNKNOWN:
            label = y[encoded.argmin()].item()
            raise InputError(f"the label {label!r} is not among the network's classes")
        return encoded

    def create_unknown_labels_error(self, labels: tuple) -> InputError:
        assert self.classes is not None
        return InputError(
            f"none of the data's labels ({join_truncated(map(repr, labels))}) is among the model's "
            f"classes ({join_truncated(map(repr, self.classes.tolist()))})"
        )

    def decode(self, outputs: np.ndarray) -> np.ndarray:
        """Convert the last layer's activations to predictions in the form of `y`."""
        if self.classes is not None:
            return self.classes[outputs.argmax(axis=1)]
        if self.target_type is TargetType.ONE_HOT:
            return (outputs.argmax(axis=1)[:, None] == np.arange(self.output_count)).astype(int)
        if self.target_type is TargetType.MULTILABEL:
            outputs = (outputs > 0.5).astype(int)
        elif self.scaling is not None:
            outputs = self.scaling.inverse_transform(outputs)
        return outputs[:, 0] if self.output_count == 1 else outputs

    def compute_probabilities(self, outputs: np.ndarray, activation: Output) -> np.ndarray:
        """Normalise the sigmoid outputs of a single-label classifier, so that rows sum to 1."""
        if self.target_type is TargetType.MULTILABEL or activation is Output.SOFTMAX:
            return outputs
        outputs = np.maximum(outputs, np.finfo(outputs.dtype).tiny)
        return outputs / np.einsum("ij->i", outputs)[:, None]

    @classmethod
    def from_network(cls, network: Network, classes: ArrayLike | None) -> TargetEncoder:
        """Create the encoder for weights that come without any `y`."""
        output_count = network.sizes[-1]
        if classes is None and network.output_activation in REGRESSION_OUTPUTS:
            return cls(TargetType.CONTINUOUS, output_count)
        if classes is None and output_count == 1:
            return cls(TargetType.MULTILABEL, 1)
        labels = np.arange(output_count) if classes is None else validate_classes(classes)
        return cls._from_classes(labels, output_count)

    @classmethod
    def from_network_and_targets(
        cls, network: Network, y: np.ndarray, classes: ArrayLike | None
    ) -> TargetEncoder:
        output_count = network.sizes[-1]
        if y.ndim == 2 or (output_count == 1 and classes is None and y.dtype.kind != "U"):
            return cls(TargetType.CONTINUOUS, output_count)
        labels = np.unique(y) if classes is None else validate_classes(classes)
        if classes is None and len(labels) < output_count:
            # `y` lacks some classes. Its numbering is accepted if only one origin fits it.
            ranges = [np.arange(start, start + output_count) for start in (0, 1)]
            ranges = [each for each in ranges if set(labels.tolist()) <= set(each.tolist())]
            if len(ranges) == 1:
                labels = ranges[0]
        return cls._from_classes(labels, output_count)

    @classmethod
    def _from_classes(cls, classes: np.ndarray, output_count: int) -> TargetEncoder:
        if len(classes) != output_count:
            raise InputError(
                f"the network has {output_count} outputs, but there are {len(classes)} classes. "
                "Give classes=, with the label of each output"
            )
        return cls(TargetType.MULTICLASS, output_count, classes)


def validate_classes(classes: ArrayLike) -> np.ndarray:
    labels = validate_y(list(classes))  # type: ignore[arg-type]
    if labels.ndim != 1 or len(np.unique(labels)) != len(labels):
        raise InputError("classes must list each label once")
    return labels


def is_class_like(y: np.ndarray) -> bool:
    """Return whether `y` holds text, booleans, or a few repeated integers."""
    if y.dtype.kind in "bU":
        return True
    if y.dtype.kind == "f" and (y != np.round(y)).any():
        return False
    values, counts = np.unique(y, return_counts=True)
    if len(values) <= MAX_ARBITRARY_CLASSES:
        return len(values) <= 2 or len(y) >= 1.5 * len(values)
    # Many classes are numbered from 0 or 1, and lack the rare extremes of a count or an age.
    is_numbered = values[0] in (0, 1) and values[-1] - values[0] == len(values) - 1
    is_balanced = counts.min() >= max(3, counts.max() / 4)
    return bool(is_numbered and is_balanced and len(values) <= MAX_NUMBERED_CLASSES)
