"""`TrainingData`: a training set, its fitted preprocessor, and any validation set."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from numbers import Real

import numpy as np

from bpfast.arrays.samples import Inputs
from bpfast.arrays.validation import validate_total_weight
from bpfast.datasets.dataset import Dataset
from bpfast.datasets.local import LocalTrainingSet, ValidationSet
from bpfast.datasets.opening import FrameOptions, open_partitions
from bpfast.datasets.partitioned import PartitionedTrainingSet
from bpfast.datasets.splitters import GroupSplitter
from bpfast.datasets.training_set import Fold, ScorableSet, TrainingSet
from bpfast.distributed.partitions import Partitions
from bpfast.errors import DistributedDataError, InputError, format_option
from bpfast.metrics.accumulator import MetricAccumulator
from bpfast.model.model import Model
from bpfast.network import Network, Output
from bpfast.objective import NetworkCost
from bpfast.preprocessing.images import infer_image_spec
from bpfast.preprocessing.piecewise_linear import fit_piecewise_linear_encoding
from bpfast.preprocessing.preprocessor import Preprocessor
from bpfast.preprocessing.scalers import fit_max_abs_scaling
from bpfast.preprocessing.target_inference import compute_class_weights
from bpfast.training import preprocessor_fit
from bpfast.training.config import InputTransform, TrainingConfig, resolve_config
from bpfast.training.options import Options
from bpfast.training.preprocessor_fit import DataSummary

MAX_UNSCALED_WEIGHT = 1e6  # A mean weight beyond this, or below its reciprocal, is divided out.
QUANTILE_SAMPLE_ITEMS = 2**21


@dataclass(frozen=True, eq=False)
class TrainingData:
    training_set: TrainingSet
    preprocessor: Preprocessor
    validation_set: ScorableSet | None = None
    scaled_output: Output | None = None  # The activation that the target scaling is fitted for.
    weight_unit: float = 1.0  # The user's weights, and so λ, are this many times the stored ones.
    _objectives: dict[tuple, NetworkCost] = field(default_factory=dict, init=False)
    _variants: dict[tuple, TrainingData] = field(default_factory=dict, init=False)

    @property
    def mean_weight(self) -> float:
        """λ is divided by the total weight, so a search for λ scales its values by this."""
        return self.weight_unit * self.training_set.total_weight / self.training_set.row_count

    @property
    def local_set(self) -> LocalTrainingSet:
        if not isinstance(self.training_set, LocalTrainingSet):
            raise DistributedDataError
        return self.training_set

    def refit_scaling(self) -> TrainingData:
        if self.scaled_output is None:
            return self
        fitted = preprocessor_fit.fit_scaling(
            self.preprocessor, self.training_set, self.scaled_output
        )
        return replace(self, preprocessor=fitted)

    def split_folds(self, test_fraction: float, fold_count: int, seed: int) -> list[Fold]:
        folds = self.training_set.split_folds(GroupSplitter(test_fraction, fold_count, seed))
        for fold in folds:
            sides = fold.train_indices, fold.test_indices
            if any(isinstance(indices, np.ndarray) and not len(indices) for indices in sides):
                row_count = self.training_set.row_count
                raise InputError(
                    f"{row_count} examples are too few to hold out {test_fraction:g} of them"
                )
        return folds

    def select_fold(self, fold: Fold) -> TrainingData:
        """Return the fold's training rows, with its test rows as the validation set."""
        return replace(
            self,
            training_set=self.training_set.select_rows(fold.train_indices),
            validation_set=self.training_set.select_rows(fold.test_indices),
        )

    def adapt_to_config(self, config: TrainingConfig) -> TrainingData:
        """Return the data with the input transform and the target scaling that `config` needs."""
        transform, output = config.input_transform, config.output_activation
        is_standard = transform in (InputTransform.STANDARD, InputTransform.CLIPPED_IN_TRAINING)
        needs_rescaling = output is Output.EXP and self.scaled_output is Output.IDENTITY
        if is_standard and not needs_rescaling:
            return self
        if (key := (transform, needs_rescaling)) not in self._variants:
            preprocessor = self._fit_input_transform(transform)
            if needs_rescaling:
                preprocessor = preprocessor_fit.fit_target_scaling(
                    preprocessor, self.training_set, output
                )
            self._variants[key] = replace(self, preprocessor=preprocessor)
        return self._variants[key]

    def _fit_input_transform(self, transform: InputTransform) -> Preprocessor:
        preprocessor = self.preprocessor
        if transform is InputTransform.UNCLIPPED:
            return replace(preprocessor, bounds=None)
        if transform is InputTransform.MAX_ABS:
            scaling = fit_max_abs_scaling(self.training_set.compute_feature_moments())
            return replace(preprocessor, scaling=scaling, bounds=None)
        if transform is InputTransform.PIECEWISE_LINEAR:
            samples = self.local_set.samples
            count = min(samples.row_count, max(1000, QUANTILE_SAMPLE_ITEMS // preprocessor.width))
            indices = np.sort(
                np.random.default_rng(0).choice(samples.row_count, count, replace=False)
            )
            return fit_piecewise_linear_encoding(
                preprocessor, samples.select_rows(indices).to_dense()
            )
        return preprocessor

    def get_objective(self, network: Network, kernel: str, threads: int | None) -> NetworkCost:
        """Return the cost function at λ = 0. Fits of the same network share its kernel."""
        if (key := (network, kernel, threads)) not in self._objectives:
            create = self.training_set.create_objective
            self._objectives[key] = create(network, self.preprocessor, kernel, threads)
        return self._objectives[key]

    def score_model(
        self, model: Model, examples: ScorableSet | None = None, includes_ranks: bool = False
    ) -> MetricAccumulator:
        """Score `model` on `examples`, or on the training set, in this data's target scaling."""
        examples = examples or self.training_set
        scorer = examples.create_scorer(model.member, model.encoding, model.threads)
        sums = scorer(model.ensemble, includes_ranks)
        return sums.convert_units(model.targets.scaling, self.preprocessor.targets.scaling)


def open_training_partitions(
    X: Inputs | Dataset | Partitions[Dataset], y: Inputs | None, options: Options
) -> AbstractContextManager[Partitions[Dataset]]:
    init = options.init
    if init is not None and not isinstance(init, Model):
        raise InputError(f"init must be a model, such as bpfast.load({init!r})")
    frame_options = FrameOptions(
        target=_list_names(options.target),
        keep=_list_names(options.keep),
        is_training=init is None,
        schema=init.schema if init else options.schema,
        classes=init.classes if init else None,
    )
    return open_partitions(X, y, options.sample_weight, options.cluster, frame_options)


def _list_names(names: str | int | Sequence[str | int] | None) -> list:
    if names is None:
        return []
    return [names] if np.ndim(names) == 0 else list(names)  # type: ignore[arg-type]


def prepare_training_data(
    partitions: Partitions[Dataset], options: Options
) -> tuple[TrainingData, TrainingConfig]:
    """Validate the examples and the options, hold out any validation set, and fit the scaling."""
    init = options.init
    is_classes = options.task == "classify" or options.classes is not None
    is_classes = is_classes or (init is not None and init.classes is not None)
    summary = partitions.map_reduce(DataSummary.from_dataset, DataSummary.merge, is_classes)
    validate_total_weight(summary.total_weight)
    assert summary.labels is not None
    preprocessor = preprocessor_fit.create_preprocessor(summary, options)
    config = resolve_config(options, preprocessor)
    config.optimizer.check_memory(config.create_network(preprocessor), summary.row_count)
    if partitions.local is None and options.threads is not None:
        raise InputError(f"{format_option('threads')} has no effect on Dask, whose workers set it")
    class_weights = None
    if options.class_weight is not None:
        class_weights = compute_class_weights(
            preprocessor.targets, summary.labels, options.class_weight
        )
        validate_total_weight(
            class_weights[preprocessor.targets.encode_known(summary.labels.values)].sum()
        )
    weight_unit = _choose_weight_unit(summary.total_weight / summary.row_count)
    arguments = preprocessor, config.output_activation, options.dtype, class_weights, weight_unit
    local_sets = partitions.map_partitions(LocalTrainingSet.from_dataset, *arguments)
    training_set = local_sets.local or PartitionedTrainingSet(local_sets)
    if init is None:
        spec = infer_image_spec(
            preprocessor.width, preprocessor.image_spec, training_set.sample_rows
        )
        preprocessor = replace(preprocessor, image_spec=spec)
    scaled_output = config.output_activation if init is None and options.scale != "none" else None
    data = TrainingData(training_set, preprocessor, None, scaled_output, weight_unit)
    data = _attach_validation_set(data, options)
    if init is not None:
        extended = preprocessor_fit.extend_feature_ranges(preprocessor, data.training_set)
        data = replace(data, preprocessor=extended)
    return data.refit_scaling(), config


def _choose_weight_unit(mean_weight: float) -> float:
    """float32 cannot hold extreme weights. A power of two rescales them exactly."""
    if 1 / MAX_UNSCALED_WEIGHT < mean_weight < MAX_UNSCALED_WEIGHT:
        return 1.0
    return 2.0 ** round(math.log2(mean_weight))


def _attach_validation_set(data: TrainingData, options: Options) -> TrainingData:
    validation, name, preprocessor = (
        options.validation,
        format_option("validation"),
        data.preprocessor,
    )
    if validation is None:
        return data
    if isinstance(validation, float | Real):
        if not 0 < float(validation) < 1:
            raise InputError(f"{name} must be a fraction between 0 and 1, not {validation:g}")
        return data.select_fold(data.split_folds(float(validation), 1, options.seed)[0])
    if callable(validation):
        dataset = validation(preprocessor)
    elif isinstance(validation, tuple | list) and len(validation) == 2:
        frame_options = FrameOptions(schema=preprocessor.schema)
        with open_partitions(*validation, options=frame_options) as partitions:
            dataset = partitions.get_local()
    else:
        raise InputError(f"{name} must be a fraction, or a pair (X, y)")
    return replace(
        data, validation_set=ValidationSet(dataset, preprocessor, data.training_set.dtype)
    )
