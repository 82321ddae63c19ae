"""Inference of the task and the classes from `y`, which may lie in several partitions."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bpfast.arrays.targets import (
    MAX_NUMBERED_CLASSES,
    REGRESSION_OUTPUTS,
    TargetEncoder,
    TargetType,
    is_class_like,
    validate_classes,
)
from bpfast.arrays.validation import to_numeric_array, validate_y
from bpfast.errors import InputError, format_option
from bpfast.network import Output

MAX_RARE_CLASSES = 30  # Beyond this many classes, most labels must repeat.
MAX_REPRESENTATIVE_ROWS = 1e5


class LabelCounts(NamedTuple):
    """A mergeable summary of `y` that determines its type: its distinct labels, or a few rows."""

    values: np.ndarray
    counts: np.ndarray
    weights: np.ndarray  # The total of each label.
    max_count: int | None  # More distinct numbers than this cannot be classes.

    @classmethod
    def from_targets(
        cls, y: np.ndarray, weights: np.ndarray | None, is_classes: bool
    ) -> LabelCounts:
        if weights is not None and weights.any():
            y, weights = y[weights > 0], weights[weights > 0]
        ones = np.ones(len(y))
        max_count = None if is_classes or y.dtype.kind == "U" else MAX_NUMBERED_CLASSES + 1
        return cls(y, ones, ones if weights is None else weights, max_count)._reduce_rows()

    def merge(self, other: LabelCounts) -> LabelCounts:
        return LabelCounts(
            np.concatenate([self.values, other.values]),
            np.concatenate([self.counts, other.counts]),
            np.concatenate([self.weights, other.weights]),
            self.max_count,
        )._reduce_rows()

    def _reduce_rows(self) -> LabelCounts:
        y, limit = self.values, self.max_count
        if y.ndim == 2:  # Keep a row that is not binary, and a row that is not one-hot.
            matrix = to_numeric_array(y, "y with several columns").astype(float)
            is_not_binary = ((matrix != 0) & (matrix != 1)).any(axis=1)
            rows = [is_not_binary.argmax(), abs(matrix.sum(axis=1) - 1).argmax()]
        elif limit and y.dtype.kind == "f" and (is_fraction := y != y.round()).any():
            rows = [is_fraction.argmax()]
        else:
            labels, inverse = np.unique(y, return_inverse=True)
            counts, weights = np.bincount(inverse, self.counts), np.bincount(inverse, self.weights)
            return LabelCounts(labels[:limit], counts[:limit], weights[:limit], limit)
        return LabelCounts(y[rows], self.counts[rows], self.weights[rows], limit)

    def build_representative_y(self) -> np.ndarray:
        """Return a short `y` of the same type, with the same classes in the same proportions."""
        repeats = np.ceil(self.counts * min(1, MAX_REPRESENTATIVE_ROWS / self.counts.sum()))
        return np.repeat(self.values, repeats.astype(int), axis=0)


def infer_target_encoder(
    y: np.ndarray, task: str, classes: ArrayLike | None, output: Output | None
) -> TargetEncoder:
    """`task`, `classes` and the `output` activation are the user's options."""
    if task == "auto" and output in REGRESSION_OUTPUTS and y.dtype.kind != "U":
        task = "regress"
    elif task == "auto" and output is not None and y.ndim == 2:
        task = "classify"
    encoder = _create_encoder(y, task, classes)
    if encoder.is_regression and y.dtype.kind == "U":
        raise InputError(f"regression needs numbers, but y holds text such as {y.flat[0].item()!r}")
    if classes is not None and encoder.classes is None:
        raise InputError("classes= needs one label for each example, and the task 'classify'")
    if output is not None and output in REGRESSION_OUTPUTS and not encoder.is_regression:
        option = format_option("output_activation", output.name.lower())
        raise InputError(f"{option} is for regression: use sigmoid or softmax for classes")
    if output is Output.SOFTMAX and encoder.output_count == 1:
        raise InputError(
            f"softmax needs classes, but y holds numbers: give {format_option('task', 'classify')}"
        )
    return encoder


def _create_encoder(y: np.ndarray, task: str, classes: ArrayLike | None) -> TargetEncoder:
    if y.ndim == 2:
        y = to_numeric_array(y, "y with several columns")
        if task == "regress" or (task == "auto" and not ((y == 0) | (y == 1)).all()):
            return TargetEncoder(TargetType.CONTINUOUS, y.shape[1])
        is_one_hot = np.allclose(y.sum(axis=1), 1)
        return TargetEncoder(
            TargetType.ONE_HOT if is_one_hot else TargetType.MULTILABEL, y.shape[1]
        )
    if task == "regress" or (task == "auto" and classes is None and not is_class_like(y)):
        return TargetEncoder(TargetType.CONTINUOUS, 1)
    labels = np.unique(y) if classes is None else validate_classes(classes)
    if len(labels) < 2:
        raise InputError(
            f"every example has the label {labels[0].item()!r}: training needs two classes or more"
        )
    if classes is None and len(labels) > max(MAX_RARE_CLASSES, 0.75 * len(y)):
        raise InputError(
            f"{len(labels):,} of the {len(y):,} labels are distinct, such as "
            f"{labels[0].item()!r}, so they cannot be classes. Choose another target, or give "
            f"numbers with {format_option('task', 'regress')}"
        )
    return TargetEncoder(TargetType.MULTICLASS, len(labels), labels)


def compute_class_weights(
    encoder: TargetEncoder, labels: LabelCounts, class_weight: str | Mapping[object, float]
) -> np.ndarray:
    """Return the factor for the sample weights of each class."""
    name = format_option("class_weight")
    if encoder.classes is None:
        raise InputError(f"{name} needs one label for each example")
    if class_weight == "balanced":  # Each class that is present gets the same total weight.
        indices = encoder.encode_known(labels.values)
        totals = np.bincount(indices, labels.weights, encoder.output_count)
        return totals.sum() / max(np.count_nonzero(totals), 1) / np.where(totals > 0, totals, 1)
    if not isinstance(class_weight, Mapping):
        raise InputError(f"{name} must be 'balanced' or a dict, not {class_weight!r}")
    factors = np.ones(encoder.output_count)
    if class_weight:
        factors[encoder.encode_known(validate_y(list(class_weight)))] = list(class_weight.values())
    return factors
