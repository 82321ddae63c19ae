"""The entry points from data to a fitted model: `train`, `train_many` and `tune`."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

from bpfast import progress
from bpfast.arrays.samples import Inputs
from bpfast.datasets.dataset import Dataset
from bpfast.datasets.local import LocalTrainingSet
from bpfast.diagnostics import warn_caller
from bpfast.distributed.partitions import Partitions
from bpfast.errors import BaselineWarning, DivergedError, InputError, require_count
from bpfast.model.model import Model
from bpfast.model.validation_report import ValidationReport
from bpfast.model_selection.grid_search import search_grid
from bpfast.model_selection.lambda_search import select_lambda
from bpfast.model_selection.racing import select_model
from bpfast.model_selection.reporting import create_report
from bpfast.model_selection.scoring import CrossValidationScore, find_best_score
from bpfast.objective import validate_lambda
from bpfast.training.config import TrainingConfig, parse_hidden_sizes, resolve_config
from bpfast.training.member import build_model
from bpfast.training.monitor import TrainingMonitor
from bpfast.training.network_fit import NetworkFit
from bpfast.training.options import FOLDS, Options, parse_options
from bpfast.training.parallel import fit_networks
from bpfast.training.training_data import (
    TrainingData,
    open_training_partitions,
    prepare_training_data,
)
from bpfast.training.training_run import TrainingRun

# Fits that agree in these options share their validated and preprocessed data.
DATA_OPTIONS = (
    *(
        "target",
        "keep",
        "sample_weight",
        "cluster",
        "task",
        "classes",
        "class_weight",
        "validation",
    ),
    *("picture", "schema", "output_activation", "scale", "dtype", "loss", "init"),
)


def train(
    X: Inputs | Dataset | Partitions[Dataset],
    y: Inputs | None = None,
    *,
    monitor: TrainingMonitor | None = None,
    **options: object,
) -> Model:
    """Fit a model.

    With no option that describes the network or its training, cross-validation selects a
    configuration, and the model is an ensemble of its fold networks.

    Parameters
    ----------
    X : array_like, sparse matrix, data frame, Dask collection or Dataset
        A row for each example.
    y : array_like, optional
        Labels, numbers, or a matrix with a column for each output. It is not needed if `X` is a
        `Dataset`, or with `target`.
    monitor : TrainingMonitor, optional
        The command line's hook for checkpoints and interrupts.
    **options
        The fields of `Options`, such as `target`, `hidden`, `lam`, `iters` and `validation`.

    Returns
    -------
    Model

    Examples
    --------
    >>> import bpfast
    >>> X, y = bpfast.load_digits()
    >>> model = bpfast.train(X, y, lam=1, iters=50, validation=0.2)
    >>> model.held_out.accuracy > 0.9
    True
    """
    parsed = parse_options(options)
    with progress.show_progress("Preparing"), open_training_partitions(X, y, parsed) as partitions:
        data, config = prepare_training_data(partitions, parsed)
        return _fit_model(data, config, parsed, monitor or TrainingMonitor())


def _fit_model(
    data: TrainingData, config: TrainingConfig, options: Options, monitor: TrainingMonitor
) -> Model:
    # Model selection requires a `LocalTrainingSet`, so distributed data trains a single network.
    selects_model = options.selects_model and isinstance(data.training_set, LocalTrainingSet)
    monitor.start_training(data, config, selects_model)
    start_time = time.perf_counter()
    if selects_model:
        model = select_model(data, config, monitor)
    else:
        report = None
        if config.lam is None:
            lam, report = select_lambda(data, config, monitor)
            config = replace(config, lam=lam)
        model = _fit_single_network(data, config, report, monitor, options.callback)
    return _finish_model(model, data, config, time.perf_counter() - start_time)


def _fit_single_network(
    data: TrainingData,
    config: TrainingConfig,
    report: ValidationReport | None,
    monitor: TrainingMonitor,
    callback: Callable[[TrainingRun], object] | None,
) -> Model:
    """`report` is from the cross-validation that chose `config`, if there was one."""
    fit = NetworkFit(data, config)
    callbacks = [each for each in (monitor.attach_checkpoint(fit), callback) if each is not None]

    def call_callbacks(run: TrainingRun) -> bool:
        return any(each(run) for each in callbacks)

    with progress.show_progress("Training:") as status:
        status.detail = fit.run
        member = fit.fit_network(call_callbacks if callbacks else None)
    model = build_model(data.preprocessor, config, [member])
    if report is not None and model.run is not None:
        model.run = model.run._replace(lambda_score=report.held_out.score)
        # Initial weights may have been trained on the rows that were held out.
        model.report = report if config.initial_theta is None else None
    return model


def _finish_model(
    model: Model, data: TrainingData, config: TrainingConfig, seconds: float
) -> Model:
    assert model.run is not None
    model.run = model.run._replace(seconds=seconds)
    if data.validation_set is not None:
        model.report = create_report(data, [(model, data.validation_set)], config.seed)
        if model.run.validation_loss is None:
            result = model.report.held_out
            model.run = model.run._replace(
                validation_loss=result.loss, validation_score=result.score
            )
    if model.report is not None and not model.report.beats_baseline:
        result = model.report.held_out
        warn_caller(
            f"This model is no better than the baseline of a constant prediction: its held-out "
            f"score is {result.score:.4g}, and the baseline's is {result.baseline:.4g}.",
            BaselineWarning,
        )
    return model


def train_many(
    X: Inputs | Dataset,
    y: Inputs | None,
    settings: Sequence[Mapping[str, object]],
    **options: object,
) -> list[Model]:
    """Fit many models concurrently, validating and preprocessing the data once.

    Parameters
    ----------
    X, y
        As for `train`.
    settings : sequence of dict
        The options of each model.
    **options
        The options that the models share.

    Returns
    -------
    list of Model
        Each equals `train(X, y, **options, **entry)`, to the bit.

    Examples
    --------
    >>> import bpfast
    >>> X, y = [[0], [1], [2], [3]], [0.5, 1.5, 2.5, 3.5]
    >>> models = bpfast.train_many(X, y, [{"hidden": 2}, {"hidden": 8}], lam=0.1)
    >>> [str(model.network) for model in models]
    ['1-2-1', '1-8-1']
    """
    all_options = [parse_options(options | dict(entry)) for entry in settings]
    groups: dict[tuple, list[int]] = {}
    for index, each in enumerate(all_options):
        groups.setdefault(_make_data_key(each), []).append(index)
    models: dict[int, Model] = {}
    with progress.show_progress("Preparing"):
        for indices in groups.values():
            group = [all_options[index] for index in indices]
            with open_training_partitions(X, y, group[0]) as partitions:
                models.update(zip(indices, _fit_models(partitions, group), strict=True))
    return [models[index] for index in range(len(all_options))]


def _make_data_key(options: Options) -> tuple:
    values = (getattr(options, name) for name in DATA_OPTIONS)
    seed = options.seed if isinstance(options.validation, float) else None  # It selects the rows.
    return seed, *(value if isinstance(value, str | float) else id(value) for value in values)


def _fit_models(partitions: Partitions[Dataset], group: list[Options]) -> Iterator[Model]:
    data, _ = prepare_training_data(partitions, group[0])
    configs = [resolve_config(options, data.preprocessor) for options in group]
    networks = {(each.optimizer, each.create_network(data.preprocessor)) for each in configs}
    for optimizer, network in networks:
        optimizer.check_memory(network, data.training_set.row_count)
    pairs = list(zip(configs, group, strict=True))
    concurrent = [
        config for config, options in pairs if config.lam is not None and not options.callback
    ]
    fits = (NetworkFit(data, config) for config in concurrent)
    weight_count = max(network.weight_count for _, network in networks)
    with closing(
        fit_networks(fits, len(concurrent), weight_count, group[0].threads, "Training:")
    ) as members:
        for config, options in pairs:
            if config.lam is None or options.callback:
                yield _fit_model(data, config, options, TrainingMonitor())
                continue
            if isinstance(member := next(members), DivergedError):
                raise member
            model = build_model(data.preprocessor, config, [member])
            yield _finish_model(model, data, config, member.seconds)


class Tuning(NamedTuple):
    """The grid's rows, the row with the lowest held-out loss, and its model of all the data."""

    table: list[CrossValidationScore]
    best: CrossValidationScore
    model: Model


def tune(
    X: Inputs | Dataset,
    y: Inputs | None = None,
    *,
    lam: float | Sequence[float] | None = None,
    hidden: Sequence[int | Sequence[int]] | None = None,
    folds: int = FOLDS,
    **options: object,
) -> Tuning:
    """Cross-validate each λ with each hidden size, then fit the best to all the data.

    If the best value lies at an end of a default list, the search continues in that direction
    while the held-out loss falls. Each fold fits its own scaling.

    Parameters
    ----------
    X, y
        As for `train`.
    lam : float or sequence of float, optional
        By default from 0.001 to 10, times the mean sample weight.
    hidden : sequence, optional
        The hidden sizes of each network, such as `[25, (64, 32)]`. By default 10, 25 and 50.
    folds : int, default 5
    **options
        The other options of `train`.

    Returns
    -------
    Tuning
        A named tuple of `table`, `best` and `model`.

    Examples
    --------
    >>> import numpy as np, bpfast
    >>> X = np.random.default_rng(0).normal(size=(100, 2))
    >>> bpfast.tune(X, X[:, 0] * X[:, 1], lam=[0.01, 100], hidden=[8]).best.lam
    0.01
    """
    lambdas = None if lam is None else sorted({validate_lambda(value) for value in _to_list(lam)})
    sizes = (
        None if hidden is None else list(dict.fromkeys(map(parse_hidden_sizes, _to_list(hidden))))
    )
    require_count("folds", folds, 2)
    if lambdas == [] or sizes == []:
        raise InputError("tune needs at least one λ and one hidden size")
    parsed = parse_options(options | {"hidden": sizes and sizes[0], "lam": 0})
    if parsed.init is not None or parsed.validation is not None:
        raise InputError(
            "tune takes neither init nor validation: it creates its own weights and folds"
        )
    with progress.show_progress("Preparing"), open_training_partitions(X, y, parsed) as partitions:
        data, config = prepare_training_data(partitions, parsed)
        table = search_grid(data, config, lambdas, sizes, folds)
        best, start_time = find_best_score(table.rows), time.perf_counter()
        config = replace(config, hidden=best.hidden, lam=best.lam)
        report = table.create_best_report()
        model = _fit_single_network(data, config, report, TrainingMonitor(), parsed.callback)
        model = _finish_model(model, data, config, time.perf_counter() - start_time)
    order = list(dict.fromkeys(row.hidden for row in table.rows))
    return Tuning(
        sorted(table.rows, key=lambda row: (order.index(row.hidden), row.lam)), best, model
    )


def _to_list(values: object) -> list:
    is_sequence = isinstance(values, Iterable) and not isinstance(values, str)
    return list(values) if is_sequence else [values]  # type: ignore[call-overload]
