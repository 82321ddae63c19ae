"""Model selection by racing.

Every candidate runs on two folds. After each round, a candidate is eliminated if its paired error
clearly trails the best one's. The winner's fold models become the ensemble.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from bpfast.arrays.moments import Moments
from bpfast.arrays.samples import is_sparse
from bpfast.arrays.targets import TargetType
from bpfast.datasets.training_set import Fold
from bpfast.errors import DivergedError
from bpfast.model.model import Model
from bpfast.model_selection.candidates import CANDIDATE_FACTORIES, Candidate, DatasetProfile
from bpfast.model_selection.cross_validation import CrossValidator, FoldResult
from bpfast.model_selection.lambda_search import MIN_ROWS_TO_HOLD_OUT
from bpfast.model_selection.reporting import compute_typical_member_std, create_report
from bpfast.network import Output
from bpfast.text import format_count
from bpfast.training.config import InputTransform, TrainingConfig
from bpfast.training.member import build_model
from bpfast.training.monitor import TrainingMonitor
from bpfast.training.training_data import TrainingData

MAX_FOLDS, FOLDS_PER_ROUND = 6, 2
SUFFICIENT_TEST_ROWS = 6000  # In one fold.
MAX_MERGED_ROWS = 64  # In so few rows duplicates are merged, and so act exactly as weights do.
MIN_IMPROVEMENT = 0.01  # A later candidate must lower the squared error by this fraction.
MAX_LINEAR_MARGIN = 0.25  # One distant row can make the standard error against a line huge.
ELIMINATION_Z_SCORE = 1.2
OUTPUT_ACTIVATIONS = {TargetType.CONTINUOUS: Output.IDENTITY, TargetType.MULTILABEL: Output.SIGMOID}


@dataclass(eq=False)
class Trial:
    """A candidate, with its results on the folds so far."""

    candidate: Candidate
    results: list[FoldResult] = field(default_factory=list)
    squared_errors: np.ndarray = field(default_factory=lambda: np.empty(0))  # Of each test row.

    def build_model(self) -> Model:
        members = [result.member for result in self.results]
        return build_model(self.results[0].model.encoding, self.candidate.config, members)


def select_model(data: TrainingData, config: TrainingConfig, monitor: TrainingMonitor) -> Model:
    """Of `config`, only the seed and the thread count are used."""
    if data.training_set.row_count <= MAX_MERGED_ROWS:
        data = replace(data, training_set=data.local_set.merge_duplicates()).refit_scaling()
    search = RacingSearch(data, config, monitor)
    winner = search.find_winner()
    model = winner.build_model()
    assert model.run is not None
    model.run = model.run._replace(recipe=_describe_model(winner.candidate.config, model))
    if search.profile.has_test_rows and data.validation_set is None:
        held_out = [(result.model, result.test_set) for result in winner.results]
        model.report = create_report(data, held_out, config.seed)
        if model.targets.is_regression:
            model.report = model.report._replace(member_std=compute_typical_member_std(model, data))
    return model


def _describe_model(config: TrainingConfig, model: Model) -> str:
    parts = [f"{config.name}: {format_count(len(model.members), 'network')} of {model.member}"]
    if config.hidden:
        parts.append(f"{config.activation.name.lower()} units")
    if config.input_transform is InputTransform.PIECEWISE_LINEAR:
        parts.append("piecewise-linear encoding")
    return ", ".join([*parts, f"by {config.optimizer.name}"])


class RacingSearch:
    def __init__(
        self, data: TrainingData, config: TrainingConfig, monitor: TrainingMonitor
    ) -> None:
        self.data, self.config, self.monitor = data, config, monitor
        self.profile = _create_profile(data)
        self.folds = self._split_folds()
        self.validator = CrossValidator(data, self.folds, refits_scaling=False, monitor=monitor)
        self._last_error: DivergedError | None = None

    def _split_folds(self) -> list[Fold]:
        """Large data holds out a smaller fraction, and averages fewer networks."""
        row_count, item_count = self.profile.row_count, self.profile.row_count * self.profile.width
        if not self.profile.has_test_rows:
            return [Fold(0, np.arange(row_count), np.arange(row_count))]
        if row_count <= 20_000 and item_count <= 1e7:
            fold_count = MAX_FOLDS
        else:
            fold_count = 2 * FOLDS_PER_ROUND if item_count <= 2e6 else FOLDS_PER_ROUND
        min_part_count = 2 * MAX_FOLDS if item_count > 2e7 else MAX_FOLDS
        part_count = max(min_part_count, row_count // SUFFICIENT_TEST_ROWS)
        return self.data.split_folds(1 / part_count, fold_count, self.config.seed)

    def find_winner(self) -> Trial:
        trials: list[Trial] = []
        unexplained_fraction, total_squares = 1.0, self._sum_squared_deviations()
        for create_candidate in CANDIDATE_FACTORIES:
            if (candidate := create_candidate(self.profile)) is None:
                continue
            low, high = candidate.unexplained_variance_range
            if low < unexplained_fraction < high:
                seed, threads = self.config.seed * MAX_FOLDS, self.config.threads
                config = replace(candidate.config, seed=seed, threads=threads)
                trials = self._run_round([Trial(candidate._replace(config=config))], trials)
                if trials and trials[-1].candidate.config is config:
                    fraction = float(trials[-1].squared_errors.sum()) / total_squares
                    unexplained_fraction = min(unexplained_fraction, fraction)
                trials = _eliminate_trials(trials)
        finished = trials  # If every survivor diverges on a later fold, its first folds remain.
        while trials and len(trials[0].results) < len(self.folds):
            finished, trials = trials, _eliminate_trials(self._run_round(trials, []))
        if not (trials or finished):
            raise self._last_error or DivergedError.from_non_finite_cost()
        return _find_best_trial(trials or finished)

    def _sum_squared_deviations(self) -> float:
        """Return the squared error of predicting the mean, on the test rows of the first round."""
        training_set, targets = self.data.local_set, self.data.preprocessor.targets
        indices = np.concatenate([np.asarray(f.test_indices) for f in self.folds[:FOLDS_PER_ROUND]])
        samples = training_set.samples.select_rows(indices)
        Y, weights = samples.get_targets_and_weights(targets.output_count)
        if training_set.continuous_targets is not None:
            Y = targets.encode(samples.select_active_rows(training_set.continuous_targets))
        squares = np.square(Y - np.average(Y, 0, weights)).sum(axis=1)
        return float((weights * squares).sum()) or 1.0

    def _run_round(self, running: list[Trial], waiting: list[Trial]) -> list[Trial]:
        """Run the next folds of `running`. Return `waiting` and the trials that stayed finite."""
        start = len(running[0].results)
        fold_range = slice(start, min(start + FOLDS_PER_ROUND, len(self.folds)))
        names = " and ".join(trial.candidate.config.name for trial in running)
        self.monitor.stage = f"while trying {names}"
        title = f"Trying {names} on folds {start + 1} to {fold_range.stop} of {len(self.folds)}:"
        configs = [
            trial.candidate.config for trial in reversed(running)
        ]  # The slowest start first.
        outcomes = reversed(list(self.validator.cross_validate(configs, title, fold_range)))
        trials = list(waiting)
        for trial, results in zip(running, outcomes, strict=True):
            try:
                if isinstance(results, DivergedError):
                    raise results
                errors = [self._compute_squared_errors(trial, result) for result in results]
            except DivergedError as error:
                self._last_error = error
                continue
            all_errors = np.concatenate([trial.squared_errors, *errors])
            trials.append(Trial(trial.candidate, trial.results + results, all_errors))
        if trials:
            best = _find_best_trial(trials).build_model()
            weight_count = max(trial.results[0].model.member.weight_count for trial in trials)
            fit_count = len(running) * (fold_range.stop - start)
            self.monitor.finish_round(best, fit_count * self.profile.row_count * weight_count)
        return trials

    def _compute_squared_errors(self, trial: Trial, result: FoldResult) -> np.ndarray:
        """They are in the data's own target scaling, so that all candidates are comparable."""
        outputs, samples = result.predict_test_rows(trial.candidate.config.materialized_dtype)
        Y, weights = samples.get_targets_and_weights(outputs.shape[1])
        common, own = self.data.preprocessor.targets.scaling, result.model.targets.scaling
        factor = common.factor / own.factor if common and own else 1.0
        with np.errstate(over="ignore", invalid="ignore"):
            errors = weights * np.square((outputs - Y) * factor, dtype=float).sum(axis=1)
            if not np.isfinite(np.square(errors).sum()):  # Its standard error would overflow.
                raise DivergedError.from_non_finite_cost()
        return errors


def _create_profile(data: TrainingData) -> DatasetProfile:
    training_set, preprocessor, is_right_skewed = data.local_set, data.preprocessor, False
    if training_set.continuous_targets is not None:
        y = training_set.samples.select_active_rows(training_set.continuous_targets)
        moments = Moments.from_block(y)
        has_long_tail = (moments.mean - np.median(y, axis=0) > 0.1 * moments.std).all()
        is_right_skewed = bool(has_long_tail and y.min() >= 0)
    return DatasetProfile(
        row_count=training_set.row_count,
        width=preprocessor.width,
        output_count=preprocessor.targets.output_count,
        output_activation=OUTPUT_ACTIVATIONS.get(preprocessor.targets.target_type, Output.SOFTMAX),
        is_sparse=is_sparse(training_set.samples.X),
        is_images=preprocessor.image_spec is not None,
        has_test_rows=training_set.row_count >= MIN_ROWS_TO_HOLD_OUT,
        is_right_skewed=is_right_skewed,
        mean_weight=data.mean_weight,
    )


def _compare_trials(trial: Trial, best: Trial) -> tuple[float, float]:
    """Return the excess of `trial`'s error over `best`'s as a fraction, and its standard error."""
    errors = trial.squared_errors
    # Apply `loss_multiplier` only when neither candidate is a linear model.
    if not (trial.candidate.is_linear or best.candidate.is_linear):
        errors = errors * (trial.candidate.loss_multiplier / best.candidate.loss_multiplier)
    excess = (errors - best.squared_errors) / (best.squared_errors.mean() or 1)
    moments = Moments.from_block(excess[:, None])
    return moments.mean[0], moments.std[0] / np.sqrt(len(excess))


def _find_best_trial(trials: list[Trial]) -> Trial:
    """Only a linear regression extrapolates, so it stays best until it is clearly beaten."""
    best = trials[0]
    for trial in trials[1:]:
        excess, standard_error = _compare_trials(trial, best)
        margin = MIN_IMPROVEMENT
        if best.candidate.is_linear and best.candidate.config.output_activation is Output.IDENTITY:
            margin += min(standard_error, MAX_LINEAR_MARGIN)
        if excess < -margin:
            best = trial
    return best


def _eliminate_trials(trials: list[Trial]) -> list[Trial]:
    if not trials:
        return []
    best = _find_best_trial(trials)
    comparisons = {trial: _compare_trials(trial, best) for trial in trials}
    return [
        t for t, (excess, error) in comparisons.items() if excess <= ELIMINATION_Z_SCORE * error
    ]
