"""Fitting a `Preprocessor`: first the meaning of the columns and targets, then their scaling."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bpfast.arrays.moments import compute_sigma_clipped_moments
from bpfast.arrays.samples import Bounds, Scaling
from bpfast.arrays.targets import REGRESSION_OUTPUTS, validate_classes
from bpfast.arrays.validation import create_sample_view
from bpfast.datasets.dataset import Dataset
from bpfast.datasets.training_set import TrainingSet
from bpfast.errors import InputError, format_option, require_choice
from bpfast.model.model import Model
from bpfast.network import Output, parse_activation
from bpfast.preprocessing import scalers
from bpfast.preprocessing.images import ImageSpec
from bpfast.preprocessing.preprocessor import Preprocessor
from bpfast.preprocessing.schema import Schema
from bpfast.preprocessing.target_inference import LabelCounts, infer_target_encoder
from bpfast.training.options import SCALES, TASKS, Options


class DataSummary(NamedTuple):
    """What the partitions show. The fields after `row_count` are the same in all of them."""

    labels: LabelCounts | None  # None if every weight is zero.
    total_weight: float
    row_count: int  # Of non-zero weight.
    width: int
    has_declared_classes: bool
    schema: Schema | None
    image_spec: ImageSpec | None
    first_index: int | None

    @classmethod
    def from_dataset(cls, data: Dataset, is_classes: bool) -> DataSummary:
        assert data.y is not None
        shape = getattr(data.features, "shape", ())
        if len(shape) != 2 or 0 in shape:
            shape = create_sample_view(data.X).X.shape
        # Directories of images are classes, however many there are.
        is_declared = data.has_declared_classes or bool(data.picture and data.picture.from_files)
        weights = np.ones(len(data.y)) if data.weights is None else data.weights
        if len(weights) != len(data.y):
            raise InputError(f"X has {len(weights)} examples, but y has {len(data.y)}")
        labels = None
        if weights.any():
            labels = LabelCounts.from_targets(data.y, data.weights, is_classes or is_declared)
        totals = float(weights.sum(dtype=float)), int(np.count_nonzero(weights))
        return cls(
            labels, *totals, shape[1], is_declared, data.schema, data.picture, data.first_index
        )

    def merge(self, other: DataSummary) -> DataSummary:
        return self._replace(
            labels=self.labels.merge(other.labels)
            if self.labels and other.labels
            else self.labels or other.labels,
            total_weight=self.total_weight + other.total_weight,
            row_count=self.row_count + other.row_count,
        )


def create_preprocessor(summary: DataSummary, options: Options) -> Preprocessor:
    """Return a preprocessor that has no scaling yet, or else that of `options.init`."""
    assert summary.labels is not None
    require_choice("task", options.task, TASKS)
    require_choice("scale", options.scale or "auto", SCALES)
    y, task = summary.labels.build_representative_y(), options.task
    if (init := options.init) is not None:
        _require_consistent_with_init(options, init)
        aligned = init.replace_loss(options.loss).encoding.align_class_labels(y, init.network)
        return replace(aligned, classes_are_inferred=False)
    if task == "auto" and summary.has_declared_classes:
        task = "classify"
    output = None
    if options.output_activation is not None:
        output = parse_activation(Output, options.output_activation)
    schema = options.schema or summary.schema
    return Preprocessor(
        width=schema.width if schema else summary.width,
        targets=infer_target_encoder(y, task, options.classes, output),
        schema=schema,
        image_spec=options.picture or summary.image_spec,
        first_index=summary.first_index,
        loss_function=options.loss,
    )


def _require_consistent_with_init(options: Options, init: Model) -> None:
    """A model keeps its preprocessor, so an option that would change it cannot take effect."""
    is_scaled = init.scaling is not None or init.targets.scaling is not None
    conflicts = {
        "task": options.task not in ("auto", init.targets.task),
        "scale": options.scale == "none" and is_scaled,
        "classes": options.classes is not None
        and not np.array_equal(validate_classes(options.classes), np.asarray(init.classes)),
        "picture": options.picture not in (None, init.picture),
        "schema": options.schema not in (None, init.schema),
    }
    for name in filter(conflicts.get, conflicts):
        raise InputError(
            f"{format_option(name)} has no effect with {format_option('init')}, whose model keeps "
            "its own. Leave out one of the two"
        )


def fit_scaling(
    preprocessor: Preprocessor, training_set: TrainingSet, output: Output
) -> Preprocessor:
    """Return `preprocessor` with its feature and target scalings fitted to `training_set`."""
    bounds, ranges = None, None
    scaling: Scaling | None
    if preprocessor.image_spec is None:
        moments = training_set.compute_feature_moments()
        robust = compute_sigma_clipped_moments(moments, training_set.compute_feature_moments)
        scaling, ranges = scalers.fit_standard_scaling(robust), Bounds(moments.low, moments.high)
        if (has_outliers := robust.weight < moments.weight).any():
            low = np.where(has_outliers, robust.low, -np.inf)
            bounds = Bounds(low, np.where(has_outliers, robust.high, np.inf))
    else:
        scaling = scalers.create_pixel_scaling(preprocessor.image_spec.white, preprocessor.width)
    preprocessor = replace(preprocessor, scaling=scaling, bounds=bounds, feature_ranges=ranges)
    return fit_target_scaling(preprocessor, training_set, output)


def fit_target_scaling(
    preprocessor: Preprocessor, training_set: TrainingSet, output: Output
) -> Preprocessor:
    # A custom loss gets both `z` and `y` in the user's units, so one map must apply to both.
    scalable_outputs = (Output.IDENTITY,) if preprocessor.loss_function else REGRESSION_OUTPUTS
    if not (preprocessor.targets.is_regression and output in scalable_outputs):
        return preprocessor
    moments = training_set.compute_target_moments()
    if output is Output.EXP:
        return preprocessor.replace_target_scaling(scalers.fit_mean_scaling(moments))
    return preprocessor.replace_target_scaling(
        scalers.fit_standard_scaling(moments, constant_factor=1)
    )


def extend_feature_ranges(preprocessor: Preprocessor, training_set: TrainingSet) -> Preprocessor:
    """For a model that continues training: include the new examples in its ranges."""
    if (ranges := preprocessor.feature_ranges) is None:
        return preprocessor
    moments = training_set.compute_feature_moments()
    extended = Bounds(np.fmin(ranges.low, moments.low), np.fmax(ranges.high, moments.high))
    return replace(preprocessor, feature_ranges=extended)
