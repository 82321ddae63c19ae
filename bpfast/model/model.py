"""`Model`: a preprocessor and an ensemble, which together map a user's data to predictions."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from bpfast.arrays.custom_loss import LossFunction
from bpfast.arrays.samples import Inputs, SampleView, Scaling
from bpfast.arrays.targets import TargetEncoder
from bpfast.arrays.validation import resolve_dtype, to_numeric_array
from bpfast.datasets.dataset import Dataset
from bpfast.datasets.opening import FrameOptions, open_partitions
from bpfast.distributed.partitions import Partitions, is_dask
from bpfast.ensemble import BatchPredictor, Ensemble
from bpfast.errors import DistributedDataError, InputError, format_option
from bpfast.kernels import create_evaluator
from bpfast.metrics.accumulator import MetricAccumulator
from bpfast.metrics.scorer import LocalScorer
from bpfast.model import exports, serialization
from bpfast.model.archive import create_damaged_error, write_archive
from bpfast.model.evaluation import Evaluation, create_evaluation
from bpfast.model.intervals import compute_intervals
from bpfast.model.jacobian import compute_jacobian
from bpfast.model.migrations import FORMAT, migrate_pickled_model
from bpfast.model.training_summary import TrainingSummary
from bpfast.model.validation_report import ValidationReport
from bpfast.network import Network
from bpfast.objective import validate_lambda
from bpfast.preprocessing.conversion import convert_features
from bpfast.preprocessing.images import ImageSpec
from bpfast.preprocessing.preprocessor import Preprocessor
from bpfast.preprocessing.schema import Schema
from bpfast.system.atomic import FilePath, open_atomic
from bpfast.tables.frames import is_frame

if TYPE_CHECKING:
    from bpfast.kernels.tiled.inference import Predictor

MAX_UNBATCHED_ROWS = 2**17  # Beyond this, `predict` does not hold all rows' outputs at once.


@dataclass(eq=False, repr=False)
class Model:
    """What `train` and `load` return. It averages the last `z` of its `members`.

    `network` and `theta` are the members merged into one network, over the inputs that the
    preprocessor `encoding` makes. Wherever a method takes `X`, that may be an array, a sparse
    matrix, a data frame, a dict that holds one row, or a list of such dicts.

    Examples
    --------
    >>> import bpfast
    >>> model = bpfast.train([[0, 0], [0, 1], [1, 0], [1, 1]], ["no", "yes", "yes", "no"])
    >>> model.predict([[0, 1], [1, 1]]).tolist()
    ['yes', 'no']
    """

    encoding: Preprocessor
    ensemble: Ensemble
    lam: float
    history: np.ndarray = field(default_factory=lambda: np.empty(0))  # Each iteration's cost.
    validation_history: np.ndarray = field(
        default_factory=lambda: np.empty(0)
    )  # And held-out loss.
    run: TrainingSummary | None = None
    threads: int | None = None
    report: ValidationReport | None = None
    _predictors: tuple[Preprocessor, Ensemble, list[Predictor]] | None = field(
        default=None, init=False
    )

    @classmethod
    def from_weights(
        cls, network: Network, theta: ArrayLike, classes: ArrayLike | None = None
    ) -> Model:
        """Wrap weights from any optimiser as a model. Like `Objective`, it scales nothing.

        Parameters
        ----------
        network : Network
        theta : array_like of shape (network.weight_count,)
        classes : array_like, optional
            The label of each output. By default they are numbered from 0.

        Returns
        -------
        Model

        Examples
        --------
        >>> import bpfast
        >>> line = bpfast.Network((1, 1), output_activation="identity")
        >>> bpfast.Model.from_weights(line, [1, 2]).predict([[10]])
        array([21.])
        """
        theta = to_numeric_array(theta, "theta")
        theta = network.validate_theta(theta.astype(resolve_dtype(None, theta.dtype)))
        if not np.isfinite(theta).all():
            raise InputError("theta holds weights that are NaN or infinite")
        targets = TargetEncoder.from_network(network, classes)
        preprocessor = Preprocessor(network.sizes[0], targets, classes_are_inferred=classes is None)
        return cls(preprocessor, Ensemble(network, (theta,)), 0.0)

    def __repr__(self) -> str:
        shape = f"{self.member} {self.member.activation.name.lower()}"
        if len(self.members) > 1:
            shape = f"{len(self.members)} x {shape}"
        return f"<bpfast.Model {shape}, {self.targets.task}, λ={self.lam:g}>"

    @property
    def member(self) -> Network:
        """The shape that the members share."""
        return self.ensemble.member

    @property
    def members(self) -> tuple[np.ndarray, ...]:
        """The weights of each member."""
        return self.ensemble.thetas

    @property
    def network(self) -> Network:
        return self.ensemble.merged_network

    @property
    def theta(self) -> np.ndarray:
        return self.ensemble.merged_theta

    @theta.setter
    def theta(self, theta: ArrayLike) -> None:
        theta = np.asarray(theta)
        theta = self.network.validate_theta(theta, resolve_dtype(None, theta.dtype))
        self.ensemble, self.report = Ensemble(self.network, (theta,)), None

    @property
    def dtype(self) -> np.dtype:
        return self.members[0].dtype

    @property
    def held_out(self) -> Evaluation | None:
        """The metrics on the examples that training held out, or None if it held out none."""
        return self.report and self.report.held_out

    @property
    def targets(self) -> TargetEncoder:
        return self.encoding.targets

    @property
    def classes(self) -> np.ndarray | None:
        """The label of each output, or None if `y` was not labels."""
        return self.targets.classes

    @property
    def schema(self) -> Schema | None:
        """The columns of the training table, or None if the data was not a table."""
        return self.encoding.schema

    @property
    def picture(self) -> ImageSpec | None:
        """The layout of the inputs, or None if they are not pixels."""
        return self.encoding.image_spec

    @property
    def scaling(self) -> Scaling | None:
        """The network's inputs are `(x - shift) * factor`."""
        return self.encoding.scaling

    @scaling.setter
    def scaling(self, scaling: Scaling | None) -> None:
        self.encoding = replace(self.encoding, scaling=scaling)

    def outputs(self, X: Inputs) -> np.ndarray:
        """Compute the last layer's activations, which the exercise calls `h`.

        Parameters
        ----------
        X : array_like, data frame or records

        Returns
        -------
        ndarray of shape (examples, outputs)
            For a regression they are in scaled units.
        """
        return self._map_rows(self._compute_outputs, X)

    def predict(self, X: Inputs) -> np.ndarray:
        """Predict labels or values.

        Parameters
        ----------
        X : array_like, data frame or records

        Returns
        -------
        ndarray
            One entry per example, in the form that `y` had. Lazy if `X` is a Dask collection.
        """
        return self._map_rows(self._compute_predictions, X)

    def predict_proba(self, X: Inputs) -> np.ndarray:
        """Predict the probability of each class.

        Parameters
        ----------
        X : array_like, data frame or records

        Returns
        -------
        ndarray of shape (examples, classes)
            In the order of `classes`. Rows sum to 1, except for multilabel targets.
        """
        if self.targets.is_regression:
            raise InputError("a regression model has no probabilities: use predict")
        return self._map_rows(lambda X: self.compute_probabilities(self._compute_outputs(X)), X)

    def predict_interval(self, X: Inputs, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """Compute prediction intervals for a regression.

        Parameters
        ----------
        X : array_like, data frame or records
        level : float, default 0.9
            The fraction of new rows whose true value should lie in the interval.

        Returns
        -------
        low, high : ndarray
            Each has the shape of `predict(X)`.
        """
        self.require_intervals(level)
        bounds, count = (
            self._map_rows(partial(self.compute_bounds, level), X),
            self.targets.output_count,
        )
        return (
            (bounds[:, 0], bounds[:, 1]) if count == 1 else (bounds[:, :count], bounds[:, count:])
        )

    def jacobian(self, X: Inputs) -> np.ndarray:
        """Differentiate the predicted values, or probabilities, by the numeric features.

        Parameters
        ----------
        X : array_like, data frame or records

        Returns
        -------
        ndarray of shape (examples, outputs, numeric features)
            In the user's units.
        """
        return compute_jacobian(self.encoding, self.ensemble, self.transform(X), self.threads)

    def activations(self, X: Inputs) -> list[np.ndarray]:
        """Compute the activations of the hidden layers.

        Parameters
        ----------
        X : array_like, data frame or records

        Returns
        -------
        list of ndarray of shape (examples, units)
        """
        evaluator = create_evaluator(self.network, self.transform(X), self.threads)
        return evaluator.compute_activations(self.theta)[:-1]

    def evaluate(
        self,
        X: Inputs | Dataset | Partitions[Dataset],
        y: Inputs | None = None,
        lam: float | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        cluster: str | None = None,
        loss: LossFunction | None = None,
    ) -> Evaluation:
        """Compute the model's metrics on labelled examples.

        Parameters
        ----------
        X : array_like, data frame or Dataset
        y : array_like, optional
            It is not needed if `X` is a `Dataset`, or a data frame that holds the model's target.
        lam : float, optional
            The λ in the cost. By default it is the model's.
        sample_weight : array_like, optional
        cluster : str, optional
            The address of a Dask scheduler.
        loss : callable, optional
            A custom loss, in place of the model's.

        Returns
        -------
        Evaluation
        """
        with self.open_partitions(X, y, sample_weight, cluster) as partitions:
            preprocessor = self.replace_loss(loss).align_class_labels(partitions).encoding
            arguments = preprocessor, self.ensemble, self.threads
            sums = partitions.map_reduce(_score_dataset, MetricAccumulator.merge, *arguments)
        return self.create_evaluation(sums, self.lam if lam is None else validate_lambda(lam))

    def save(self, path: FilePath) -> None:
        """Write the model to one file, atomically and without pickle.

        Parameters
        ----------
        path : str or path-like
        """
        with open_atomic(path) as file:
            write_archive(file, self.to_dict())

    def export(self, path: FilePath) -> None:
        """Write the model for another program. Each format takes raw, unscaled features.

        Parameters
        ----------
        path : str or path-like
            Its suffix selects the format: `.mat`, `.onnx` or `.c`.
        """
        contents = exports.render_export(self.encoding, self.ensemble, path)
        with open_atomic(path) as file:
            file.write(contents)

    def _map_rows(self, function: Callable[[Inputs], np.ndarray], X: Inputs) -> np.ndarray:
        """Apply `function` to the feature matrix of `X`: at once, or lazily for Dask."""
        if isinstance(X, Dataset):
            X = X.features
        if not is_dask(X):
            return self._apply_to_features(function, X)
        from bpfast.distributed.collections import map_rows

        example_result = function(np.zeros((1, self.encoding.width)))
        return map_rows(partial(self._apply_to_features, function), X, example_result)

    def _apply_to_features(self, function: Callable[[Inputs], np.ndarray], X: Inputs) -> np.ndarray:
        result = function(X := convert_features(X, self.schema))
        if self.encoding.feature_ranges is not None:
            self.encoding.find_out_of_range_rows(X).emit_warnings()
        return result

    def _compute_outputs(self, X: Inputs) -> np.ndarray:
        preprocessor, ensemble, cached = self.encoding, self.ensemble, self._predictors
        if cached is None or cached[0] is not preprocessor or cached[1] is not ensemble:
            from bpfast.kernels.tiled.inference import Predictor

            network, thetas = ensemble.terms
            transform = preprocessor.width, preprocessor.attach_transform
            predictors = [Predictor(network, theta, *transform) for theta in thetas]
            cached = self._predictors = preprocessor, ensemble, predictors
        return ensemble.combine_terms([each.compute_outputs(X, self.threads) for each in cached[2]])

    def _compute_predictions(self, X: Inputs) -> np.ndarray:
        if len(shape := getattr(X, "shape", [])) == 2 and shape[0] > MAX_UNBATCHED_ROWS:
            return np.concatenate([self.targets.decode(h) for h in self.iterate_outputs(X)])
        return self.targets.decode(self._compute_outputs(X))

    def iterate_outputs(self, X: Inputs) -> Iterator[np.ndarray]:
        """Yield the outputs in batches, without a warning about out-of-range rows."""
        predictor = BatchPredictor(self.transform(X), self.threads)
        return (batch.outputs for batch in predictor.iterate_batches(self.ensemble))

    def compute_probabilities(self, outputs: np.ndarray) -> np.ndarray:
        return self.targets.compute_probabilities(outputs, self.member.output_activation)

    def require_intervals(self, level: float) -> None:
        if not self.targets.is_regression:
            raise InputError("intervals are for regression. Classes have probabilities instead")
        if not 0 < level < 1:
            raise InputError(f"an interval's level is between 0 and 1, such as 0.9, not {level:g}")
        if self.report is None:
            raise InputError(
                "this model held nothing out, so its errors on new rows are unknown. Train it with "
                f"{format_option('validation', 0.2)}, or with no option on 20 rows or more"
            )

    def compute_bounds(self, level: float, X: Inputs) -> np.ndarray:
        """Return a row for each example: the outputs' lower bounds, then their upper bounds."""
        assert self.report is not None
        predictor = BatchPredictor(self.transform(X), self.threads)
        return compute_intervals(predictor, self.ensemble, self.targets, self.report, level)

    def create_evaluation(self, sums: MetricAccumulator, lam: float) -> Evaluation:
        penalty = lam / 2 * self.network.sum_squared_weights(self.theta)
        return create_evaluation(sums, self.targets, penalty)

    def transform(self, X: Inputs) -> SampleView:
        """Return `X` as the network's inputs."""
        if is_dask(X):
            raise DistributedDataError
        return self.encoding.transform(X, self.dtype)

    def transform_labelled(
        self, X: Inputs | Dataset, y: Inputs | None = None, skips_unknown: bool = False
    ) -> SampleView:
        """Return the network's inputs and targets, for anything local that `evaluate` takes."""
        if is_dask(X):
            raise DistributedDataError
        with self.open_partitions(X, y) as partitions:
            data = partitions.get_local()
        features = data.get_features(self.schema)
        known, _, labels = self.encoding.transform_labelled(
            features, data.y, None, self.network, self.dtype
        )
        if labels and not (skips_unknown and known.row_count):
            raise InputError(f"the label {labels[0]!r} is not among the network's classes")
        return known

    def open_partitions(
        self,
        X: Inputs | Dataset | Partitions[Dataset],
        y: Inputs | None,
        weights: ArrayLike | None = None,
        cluster: str | None = None,
    ) -> AbstractContextManager[Partitions[Dataset]]:
        target = self.schema.targets if self.schema and y is None and is_frame(X) else ()
        options = FrameOptions(target, schema=self.schema, classes=self.classes)
        return open_partitions(X, y, weights, cluster, options)

    def align_class_labels(self, partitions: Partitions[Dataset]) -> Model:
        """Return a copy whose adaptable classes are labelled as in all of `partitions`."""
        if not self.encoding.has_adaptable_classes:
            return self
        if not (labels := sorted(partitions.map_reduce(_collect_labels, operator.or_))):
            return self
        return replace(
            self, encoding=self.encoding.align_class_labels(np.array(labels), self.network)
        )

    def replace_loss(self, loss: LossFunction | None) -> Model:
        """Return a copy with the custom `loss`, or the model itself for None."""
        return (
            self
            if loss is None
            else replace(self, encoding=replace(self.encoding, loss_function=loss))
        )

    def to_dict(self) -> dict:
        return {
            "format": FORMAT,
            **serialization.serialize_preprocessor(self.encoding),
            **serialization.serialize_ensemble(self.ensemble),
            "lambda": self.lam,
            "history": self.history,
            "validation_history": self.validation_history,
            "run": serialization.serialize_summary(self.run),
            "assessment": serialization.serialize_report(self.report),
        }

    @classmethod
    def from_dict(cls, fields: dict, source: FilePath) -> Model:
        """Invert `to_dict`. An error names `source`."""
        try:
            ensemble = serialization.deserialize_ensemble(fields)
            return cls(
                encoding=serialization.deserialize_preprocessor(fields, ensemble.member),
                ensemble=ensemble,
                lam=validate_lambda(fields["lambda"]),
                history=fields["history"],
                validation_history=fields["validation_history"],
                run=serialization.deserialize_summary(fields["run"]),
                report=serialization.deserialize_report(fields["assessment"]),
            )
        except (KeyError, TypeError, ValueError) as error:
            raise create_damaged_error(source, error) from None

    def __getstate__(self) -> dict:
        return self.to_dict() | {"threads": self.threads}

    def __setstate__(self, state: dict) -> None:
        vars(self).update(vars(Model.from_dict(migrate_pickled_model(state), "the pickle")))
        self.threads = state.get("threads")

    def __copy__(self) -> Model:  # Unlike a pickle, a copy keeps a custom loss.
        return replace(self)

    def __deepcopy__(self, memo: dict) -> Model:
        model = Model.__new__(Model)
        model.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return model.replace_loss(self.encoding.loss_function)


def _collect_labels(data: Dataset) -> set:
    return set() if data.y is None else set(np.unique(data.y).tolist())


def _score_dataset(
    data: Dataset, preprocessor: Preprocessor, ensemble: Ensemble, threads: int | None
) -> MetricAccumulator:
    # float32 cannot hold very small or very large sample weights.
    dtype = ensemble.thetas[0].dtype if data.weights is None else np.dtype(np.float64)
    features = data.get_features(preprocessor.schema)
    labelled = preprocessor.transform_labelled(
        features, data.y, data.weights, ensemble.member, dtype
    )
    return LocalScorer(labelled, preprocessor.targets, threads)(ensemble, includes_ranks=True)
