"""`Preprocessor`: the fitted transform from a user's data to a network's inputs and targets."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bpfast.arrays.custom_loss import CustomLoss, LossFunction
from bpfast.arrays.labels import UNKNOWN, cast_integral_labels
from bpfast.arrays.samples import Bounds, Inputs, SampleView, Scaling, is_sparse
from bpfast.arrays.targets import TargetEncoder
from bpfast.arrays.validation import (
    attach_targets,
    attach_weights,
    create_sample_view,
    require_feature_count,
)
from bpfast.diagnostics import Diagnostics
from bpfast.errors import InputError
from bpfast.network import Network
from bpfast.preprocessing.conversion import convert_features, convert_targets
from bpfast.preprocessing.feature_table import FeatureTable
from bpfast.preprocessing.images import COURSE_IMAGE_SPEC, ImageSpec
from bpfast.preprocessing.range_check import RangeChecker
from bpfast.preprocessing.schema import Schema, map_columns_to_features
from bpfast.system.limits import require_memory


class LabelledSamples(NamedTuple):
    """Examples with targets, split by whether the network has an output for their label."""

    known: SampleView
    unknown: SampleView | None = None
    unknown_labels: tuple = ()


@dataclass(frozen=True, eq=False)
class Preprocessor:
    """`schema` encodes a table's columns as `width` features.

    Each input of the network is then the feature at `feature_indices`, clipped to `bounds` and
    transformed by `scaling`.
    """

    width: int
    targets: TargetEncoder
    schema: Schema | None = None
    image_spec: ImageSpec | None = None
    first_index: int | None = None  # Whether LIBSVM files count features from 0 or 1.
    scaling: Scaling | None = None
    bounds: Bounds | None = None
    feature_indices: np.ndarray | None = None  # None makes each feature one input.
    feature_ranges: Bounds | None = None  # In the training data.
    classes_are_inferred: bool = False  # Bare weights have only a guess, until they meet labels.
    loss_function: LossFunction | None = None

    @property
    def input_count(self) -> int:
        return self.width if self.feature_indices is None else len(self.feature_indices)

    @property
    def is_affine(self) -> bool:
        return self.bounds is None and self.feature_indices is None

    @property
    def feature_names(self) -> list[str]:
        return self.schema.input_names if self.schema else list(map(str, range(self.width)))

    @property
    def output_names(self) -> list[str]:
        """The names of the target columns, or else the outputs' indices."""
        names, count = self.schema.targets if self.schema else (), self.targets.output_count
        return list(map(str, names if len(names) == count else range(count)))

    @property
    def output_labels(self) -> list:
        """What each output stands for: its class, or else its name."""
        return self.output_names if self.targets.classes is None else self.targets.classes.tolist()

    @cached_property
    def column_features(self) -> dict[str, slice]:
        """The features that each source column became."""
        return map_columns_to_features(self.schema, self.width)

    @property
    def numeric_features(self) -> np.ndarray:
        return np.flatnonzero(self.schema.is_numeric) if self.schema else np.arange(self.width)

    @cached_property
    def loss(self) -> CustomLoss | None:
        if self.loss_function is None:
            return None
        if self.targets.scaling is None:
            return CustomLoss(self.loss_function)
        return CustomLoss.from_scaling(self.loss_function, *self.targets.scaling)

    @cached_property
    def _range_checker(self) -> RangeChecker | None:
        names = self.feature_names if self.schema else [f"input {n}" for n in range(self.width)]
        return self.feature_ranges and RangeChecker(self.feature_ranges, names)

    def find_out_of_range_rows(
        self, X: Inputs, row_names: np.ndarray | None = None, noun: str = "example"
    ) -> Diagnostics:
        """Note the rows of the feature matrix `X` that lie far outside the training data."""
        if self._range_checker is None or is_sparse(X):
            return Diagnostics()
        return self._range_checker.check_rows(np.asarray(X), row_names, noun)

    def replace_target_scaling(self, scaling: Scaling | None) -> Preprocessor:
        return replace(self, targets=replace(self.targets, scaling=scaling))

    def transform(self, X: Inputs | FeatureTable, dtype: np.dtype) -> SampleView:
        """Convert an array, a frame or records to the network's inputs."""
        samples = create_sample_view(convert_features(X, self.schema), dtype)
        require_feature_count(self.width, samples)
        return self.attach_transform(samples)

    def attach_transform(self, samples: SampleView) -> SampleView:
        """Return a view of untransformed `samples` that applies this transform as it is read."""
        if self.feature_indices is not None and is_sparse(samples.X):  # The result is not sparse.
            require_memory(8 * math.prod(samples.X.shape), "converting these rows to dense ones")
            samples = samples._replace(X=samples.X.toarray())
        return samples._replace(
            scaling=self.scaling, bounds=self.bounds, feature_indices=self.feature_indices
        )

    def transform_labelled(
        self,
        X: Inputs | FeatureTable,
        y: Inputs,
        weights: ArrayLike | None,
        network: Network,
        dtype: np.dtype,
    ) -> LabelledSamples:
        y = convert_targets(y, self.schema)
        encoded = self.align_class_labels(y, network).targets.encode(y)
        samples = attach_weights(self.transform(X, dtype), weights)._replace(loss=self.loss)
        if encoded.ndim == 2 or encoded.min() != UNKNOWN:
            return LabelledSamples(attach_targets(samples, encoded, network))
        samples, is_known = attach_targets(samples, encoded.clip(0), network), encoded != UNKNOWN
        return LabelledSamples(
            samples.select_rows(np.flatnonzero(is_known)),
            samples.select_rows(np.flatnonzero(~is_known)),
            tuple(cast_integral_labels(np.unique(y[~is_known])).tolist()),
        )

    @property
    def is_for_course_digits(self) -> bool:
        classes, spec = self.targets.classes, self.image_spec
        if spec is None or classes is None or spec.shape != COURSE_IMAGE_SPEC.shape:
            return False
        return set(classes.tolist()) in (set(range(10)), set(range(1, 11)))

    @property
    def has_adaptable_classes(self) -> bool:
        """Whether the data decides the labels: all of bare weights', and the digit 0 or 10."""
        return self.targets.classes is not None and (
            self.classes_are_inferred or self.is_for_course_digits
        )

    def align_class_labels(self, y: np.ndarray, network: Network) -> Preprocessor:
        """Return a copy whose adaptable classes are labelled as in `y`."""
        classes, output_count = self.targets.classes, self.targets.output_count
        if classes is None or not self.has_adaptable_classes:
            return self
        labels = cast_integral_labels(np.unique(y))
        label_set = set(labels.tolist())
        if self.is_for_course_digits:
            if len(zero_labels := label_set & {0, 10}) == 1:
                classes = np.where(classes % 10 == 0, zero_labels.pop(), classes)
        elif label_set <= set(classes.tolist()):
            pass
        elif len(labels) == output_count:
            classes = labels
        elif len(network.sizes) == 2 and len(labels) > output_count:
            raise InputError(
                f"the weights are a single layer of {output_count} units, and the data has "
                f"{len(labels)} classes: a layer seems to be missing. "
                "Name all their files, as in 'layer?.csv'"
            )
        elif label_set <= set(range(output_count)):
            classes = np.arange(output_count)
        targets = replace(self.targets, classes=classes)
        return replace(self, targets=targets, classes_are_inferred=False)
