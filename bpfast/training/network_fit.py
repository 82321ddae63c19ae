"""`NetworkFit`: the one procedure that fits a network, from a `TrainingConfig` to a `Member`."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from bpfast.arrays.samples import SampleView, Scaling
from bpfast.datasets.local import LocalTrainingSet, can_materialize
from bpfast.ensemble import Ensemble
from bpfast.metrics.accumulator import ValidationScore
from bpfast.metrics.scorer import LocalScorer, Scorer
from bpfast.model.model import Model
from bpfast.objective import NetworkCost, Objective
from bpfast.optimizers.stopping import StopReason
from bpfast.preprocessing.images import augment_with_translations
from bpfast.preprocessing.preprocessor import LabelledSamples
from bpfast.training.config import Initializer, TrainingConfig
from bpfast.training.initializers import fit_random_features, initialize_nguyen_widrow
from bpfast.training.member import Member, build_model
from bpfast.training.training_data import TrainingData
from bpfast.training.training_run import TrainingRun

# An input's scale is its weights' sum of squares to this power. 0.5 would be the group lasso, and
# a little less keeps a weak input from vanishing.
RELEVANCE_EXPONENT = 0.45


class NetworkFit:
    """The constructor prepares what fits share, so `fit_network` may run on any thread.

    Unless the configuration materialises its inputs, `run` exists from the start. It may then be
    restored from a checkpoint, or be completed in compiled code, before `fit_network` is called.
    The validation set of `data` is used only if `validates` is set.
    """

    def __init__(self, data: TrainingData, config: TrainingConfig, validates: bool = True) -> None:
        assert config.lam is not None
        self._validation_set = data.validation_set if validates else None
        self.data, self.config, self._lam = data, config, config.lam / data.weight_unit
        self.network = config.create_network(data.preprocessor)
        self.run: TrainingRun | None = None
        self._input_scales: np.ndarray | float = 1.0
        self._finished_runs: list[TrainingRun] = []
        if config.materialized_dtype is None:
            objective = data.get_objective(self.network, config.kernel, config.threads)
            self.run = self._start_run(objective, self._initialize_weights(objective.dtype))
        else:
            self._samples = self._create_view(data.local_set)

    @property
    def multiply_add_count(self) -> int:
        """The examples times the weights, which is proportional to the time of one pass."""
        return self.data.training_set.row_count * self.network.weight_count

    def fit_network(self, callback: Callable[[TrainingRun], object] | None = None) -> Member:
        """`callback` is called after each iteration, and stops a run by returning a true value."""
        if self.run is not None:
            if self.run.stop_reason is None:
                self.run.run_until_stopped(callback)
        elif self.config.initializer is Initializer.RANDOM_FEATURES:
            return self._solve_last_layer()
        else:
            self._run_rounds(callback)
        return self.build_member()

    def _create_view(self, examples: object) -> SampleView:
        assert isinstance(examples, LocalTrainingSet) and self.config.materialized_dtype
        preprocessor, dtype = self.data.preprocessor, self.config.materialized_dtype
        return examples.create_materialized_view(self.network, preprocessor, dtype)

    def _initialize_weights(self, dtype: np.dtype) -> np.ndarray:
        config = self.config
        if config.initial_theta is not None:
            return config.initial_theta.astype(dtype)
        if config.initializer is Initializer.NGUYEN_WIDROW:
            return initialize_nguyen_widrow(self.network, config.seed).astype(dtype)
        return self.network.random_weights(config.seed).astype(dtype)

    def _start_run(self, objective: NetworkCost, theta: np.ndarray) -> TrainingRun:
        config, objective = self.config, objective.replace_lambda(self._lam)
        solver = config.optimizer.create_solver(objective, theta, config.seed, config.stopping)
        scorer, network = self._create_scorer(), self.network

        def validate(theta: np.ndarray) -> ValidationScore:
            assert scorer is not None
            return scorer(Ensemble(network, (theta,))).validation_score

        return TrainingRun(
            solver, config.stopping, config.optimizer.step_name, validate if scorer else None
        )

    def _create_scorer(self) -> Scorer | None:
        data, config = self.data, self.config
        if self._validation_set is None:
            return None
        if config.materialized_dtype is None:
            return self._validation_set.create_scorer(
                self.network, data.preprocessor, config.threads
            )
        labelled = LabelledSamples(self._create_view(self._validation_set))
        return LocalScorer(labelled, data.preprocessor.targets, config.threads)

    def _create_objective(self, samples: SampleView) -> Objective:
        return Objective.from_samples(
            self.network, samples, 0, self.config.kernel, self.config.threads
        )

    def _run_rounds(self, callback: Callable[[TrainingRun], object] | None) -> None:
        config, samples, image_spec = self.config, self._samples, self.data.preprocessor.image_spec
        if config.augments_images and image_spec is not None:
            samples = augment_with_translations(samples.materialize_rows(), image_spec)
        theta, scaled = self._initialize_weights(samples.dtype), samples
        for _ in range(config.reweighting_rounds + 1):
            if self.run is not None:
                theta = self._scale_input_weights(self.run.best_theta, self._input_scales)
                scales = self._compute_input_relevances(theta)
                theta, scaled = (
                    self._scale_input_weights(theta, 1 / scales),
                    _scale_inputs(samples, scales),
                )
                self._finished_runs.append(self.run)
                self.run, self._input_scales = None, scales
            # A minibatch always gathers its rows, but a full pass is faster on contiguous ones.
            if not config.optimizer.uses_minibatches and can_materialize(scaled, self.network):
                scaled = scaled.materialize_rows()
            self.run = self._start_run(self._create_objective(scaled), theta)
            self.run.run_until_stopped(callback)

    def _scale_input_weights(self, theta: np.ndarray, scales: np.ndarray | float) -> np.ndarray:
        theta = theta.copy()
        self.network.layers(theta)[0][:, 1:] *= scales
        return theta

    def _compute_input_relevances(self, theta: np.ndarray) -> np.ndarray:
        """An input that is scaled down needs larger weights, so in effect its λ increases."""
        squares = np.square(self.network.layers(theta)[0][:, 1:]).sum(axis=0) + 1e-12
        relevances = squares**RELEVANCE_EXPONENT
        return relevances / np.sqrt(np.square(relevances).mean())

    def _solve_last_layer(self) -> Member:
        test = self._create_view(self._validation_set)
        theta = fit_random_features(self.network, self.config.seed, self._samples, test)
        cost, _ = self._create_objective(self._samples)(theta)
        return Member(
            theta,
            history=np.array([cost]),
            validation_scores=np.empty((0, 2)),
            lam=0.0,
            penalty=0.0,
            evaluation_count=1,
            seconds=0.0,
            stop=str(StopReason.CONVERGED),
        )

    def build_member(self) -> Member:
        """Return the best weights so far. `run` must have started."""
        assert self.run is not None
        runs, theta = [*self._finished_runs, self.run], self.run.best_theta
        lam = self.run.solver.lam * self.data.weight_unit
        return Member(
            self._scale_input_weights(theta, self._input_scales),
            history=np.array([cost for run in runs for cost in run.costs]),
            validation_scores=np.array(self.run.validation_scores).reshape(-1, 2),
            lam=lam,
            penalty=lam * self.network.sum_squared_weights(theta),
            evaluation_count=sum(run.solver.evaluation_count for run in runs),
            seconds=runs[0].seconds,
            stop=str(self.run.stop_reason or StopReason.INTERRUPTED),
        )

    def build_partial_model(self) -> Model | None:
        if self.run is None:
            return None
        return build_model(self.data.preprocessor, self.config, [self.build_member()])


def _scale_inputs(samples: SampleView, scales: np.ndarray) -> SampleView:
    shift, factor = samples.scaling or (np.zeros_like(scales), 1)
    return samples._replace(scaling=Scaling(shift, factor * scales))
