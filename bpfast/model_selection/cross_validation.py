"""`CrossValidator`: it serves model selection, the search for λ, `tune` and `audit` alike."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bpfast.arrays.samples import SampleView
from bpfast.datasets.local import LocalTrainingSet
from bpfast.datasets.training_set import Fold, ScorableSet, TrainingSet
from bpfast.ensemble import BatchPredictor
from bpfast.errors import DivergedError
from bpfast.model.model import Model
from bpfast.training.config import Initializer, TrainingConfig
from bpfast.training.member import Member, build_model
from bpfast.training.monitor import TrainingMonitor
from bpfast.training.network_fit import NetworkFit
from bpfast.training.parallel import fit_networks
from bpfast.training.training_data import TrainingData


class FoldResult(NamedTuple):
    member: Member
    model: Model  # Of that one member.
    training_set: TrainingSet
    test_set: ScorableSet

    def predict_test_rows(self, dtype: np.dtype | None = None) -> tuple[np.ndarray, SampleView]:
        """Return the outputs for the local test rows, and those rows with their scaled targets."""
        assert isinstance(self.test_set, LocalTrainingSet)
        samples = self.test_set.create_view(self.model.member, self.model.encoding, dtype)
        return BatchPredictor(samples, self.model.threads).compute_outputs(
            self.model.ensemble
        ), samples


class CrossValidator:
    """Fits configurations to the explicit train indices of each of `folds`.

    With `refits_scaling`, each fold fits its own scaling. Otherwise the folds share one
    preprocessor, as an ensemble's members must, and each adds its number to the seed.
    """

    def __init__(
        self,
        data: TrainingData,
        folds: Sequence[Fold],
        *,
        refits_scaling: bool,
        monitor: TrainingMonitor | None = None,
    ) -> None:
        self.data, self.folds, self.refits_scaling = data, folds, refits_scaling
        self.monitor = monitor or TrainingMonitor()
        self._fold_data: dict[tuple[TrainingData, int], TrainingData] = {}

    def cross_validate(
        self, configs: Sequence[TrainingConfig], title: str, fold_range: slice = slice(None)
    ) -> Iterator[list[FoldResult] | DivergedError]:
        """Yield each configuration's results on `folds[fold_range]`, or the error if one diverged.

        A fit that the monitor's checkpoint holds, under its configuration's name, is not repeated.
        """
        folds, monitor = self.folds[fold_range], self.monitor
        tasks = [(config, fold) for config in configs for fold in folds]
        pending = [task for task in tasks if _make_key(*task) not in monitor.members]
        preprocessors = [self.data.adapt_to_config(config).preprocessor for config in configs]
        networks = map(TrainingConfig.create_network, configs, preprocessors)
        weight_count = max(network.weight_count for network in networks)
        fits = (self._create_fit(config, fold) for config, fold in pending)
        with closing(
            fit_networks(fits, len(pending), weight_count, configs[0].threads, title)
        ) as results:
            for config in configs:
                keys = [_make_key(config, fold) for fold in folds]
                outcomes = [monitor.members.get(key) or next(results) for key in keys]
                if errors := [each for each in outcomes if isinstance(each, DivergedError)]:
                    yield errors[0]
                    continue
                members = [each for each in outcomes if isinstance(each, Member)]
                if monitor.checkpoint is not None:
                    monitor.members.update(zip(keys, members, strict=True))
                yield [
                    self._create_result(config, *pair) for pair in zip(folds, members, strict=True)
                ]

    def _get_fold_data(self, config: TrainingConfig, fold: Fold) -> TrainingData:
        data = self.data.adapt_to_config(config)
        if (key := (data, fold.number)) not in self._fold_data:
            fold_data = data.select_fold(fold)
            self._fold_data[key] = fold_data.refit_scaling() if self.refits_scaling else fold_data
        return self._fold_data[key]

    def _create_fit(self, config: TrainingConfig, fold: Fold) -> NetworkFit:
        self.monitor.check_interrupted()
        if not self.refits_scaling:
            config = replace(config, seed=config.seed + fold.number)
        uses_test_rows = config.early_stopping or config.initializer is Initializer.RANDOM_FEATURES
        fit = NetworkFit(self._get_fold_data(config, fold), config, uses_test_rows)
        self.monitor.register_fallback_fit(fit)
        return fit

    def _create_result(self, config: TrainingConfig, fold: Fold, member: Member) -> FoldResult:
        data = self._get_fold_data(config, fold)
        assert data.validation_set is not None
        model = build_model(data.preprocessor, config, [member])
        return FoldResult(member, model, data.training_set, data.validation_set)


def _make_key(config: TrainingConfig, fold: Fold) -> str:
    return f"{config.name}, fold {fold.number}"
