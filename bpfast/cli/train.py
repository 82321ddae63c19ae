"""The `train` command: it calls `bpfast.train`, and handles interrupts and `--resume`."""

from __future__ import annotations

import shlex
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from bpfast.cli import options, output, summary
from bpfast.cli.loading import load_data, load_model, open_data
from bpfast.cli.saving import DEFAULT_MODEL_PATH, check_model_path, save_model
from bpfast.errors import InputError
from bpfast.system.atomic import is_stream, require_writable
from bpfast.training.options import HIDDEN

if TYPE_CHECKING:
    from bpfast.training.checkpoint import Checkpoint
    from bpfast.training.monitor import TrainingMonitor

PATH_OPTIONS = ("data_path", "target_file", "init")
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@click.command(epilog="Example: bpfast train churn.csv --target Churn")
@options.data
@click.option(
    "--lambda",
    "lam",
    metavar="NUMBER|auto",
    callback=options.create_parser_callback(
        lambda text: "auto" if text.lower() == "auto" else options.parse_lambda(text)
    ),
    help="λ, the strength of the L2 regularisation: more gives a smoother model, and less a closer "
    "fit. auto chooses it by cross-validation.  [default: auto]",
)
@click.option(
    "--hidden",
    metavar="SIZES",
    callback=options.create_parser_callback(options.parse_sizes),
    help="The units in each hidden layer, such as 64,32; 0 for none.  "
    f"[default: {options.format_numbers(HIDDEN)}]",
)
@options.fitting
@click.option(
    "--validation",
    metavar="FILE|FRACTION",
    help="Examples to hold out and score the model on. "
    "A single network keeps the weights that do best on them.",
)
@click.option(
    "--init",
    metavar="MODEL",
    type=options.FILE,
    help="Start from this model's weights, scaling and classes.",
)
@click.option("--resume", is_flag=True, help="Resume the interrupted run that had this --out.")
@options.reading
@options.cluster
@options.as_json
def train(out: Path | None, resume: bool, as_json: bool, **settings: Any) -> None:
    """Fit a model to DATA, report its held-out score, and save it.

    With no option about the network or its training, cross-validation selects a configuration, and
    the model is an ensemble of its networks. Any such option gives a single network instead.
    """
    check_model_path(out, settings["data_path"], settings["target_file"], settings["validation"])
    checkpoint = _create_checkpoint(out, resume)
    if checkpoint is None:
        _run_training(settings, out, as_json, None)
        return
    if resume:
        checkpoint.load_state()
        settings = _merge_settings(settings, checkpoint.command)
    checkpoint.command = _serialize_settings(settings)
    checkpoint.save_command()
    try:
        _run_training(settings, out, as_json, checkpoint)
    except (
        Exception
    ):  # An interrupted run keeps its command, but a failed one would only fail again.
        checkpoint.remove_command()
        raise


def _create_checkpoint(out: Path | None, resume: bool) -> Checkpoint | None:
    """A streamed model has its checkpoint in the working directory, if that is writable."""
    from bpfast.training.checkpoint import Checkpoint

    def report_backup(path: Path, backup_path: Path) -> None:
        output.print_stderr(
            f"An earlier run's {path} was renamed {path.with_name(backup_path.name)}. "
            "Rename it back to resume it."
        )

    if out is not None and not is_stream(out):
        return Checkpoint(out, report_backup)
    checkpoint = Checkpoint(DEFAULT_MODEL_PATH, report_backup)
    try:
        require_writable(checkpoint.path)
    except InputError:
        if resume:
            raise
        return None
    return checkpoint


def _serialize_settings(settings: dict) -> dict:
    return {
        name: str(value) if isinstance(value, Path) else value for name, value in settings.items()
    }


def _merge_settings(settings: dict, stored: dict) -> dict:
    """Return the interrupted run's settings, except those that are given again."""
    context, merged = click.get_current_context(), dict(settings)
    for name in settings.keys() & stored.keys():
        if context.get_parameter_source(name) is ParameterSource.DEFAULT:
            merged[name] = (
                Path(stored[name]) if name in PATH_OPTIONS and stored[name] else stored[name]
            )
    return merged


def _run_training(
    settings: dict, out: Path | None, as_json: bool, checkpoint: Checkpoint | None
) -> None:
    from bpfast.api import train as train_model
    from bpfast.training.monitor import TrainingMonitor

    monitor, settings = TrainingMonitor(checkpoint), dict(settings)
    read_settings = options.pop_read_settings(settings)
    path, cluster = settings.pop("data_path"), settings.pop("cluster")
    init = settings["init"] = settings["init"] and load_model(settings["init"], path, read_settings)
    preprocessor = init.encoding if init else None
    with (
        _handle_stop_signals(monitor) as signals,
        open_data(path, read_settings, preprocessor, cluster) as opened,
    ):
        partitions, description = opened
        if checkpoint is not None:  # The user may have settled an ambiguous file at a prompt.
            checkpoint.command |= _serialize_settings(read_settings)
        settings["validation"] = _parse_validation(settings["validation"], read_settings)
        monitor.on_start = partial(summary.print_training_data, description, as_json)
        try:
            model = train_model(partitions, monitor=monitor, **settings)
        except KeyboardInterrupt:
            _save_interrupted_run(monitor, out)
            raise SystemExit(128 + (signals[0] if signals else signal.SIGINT)) from None
        saved_path = save_model(model, out)
        if checkpoint is not None:
            checkpoint.remove_command()
            checkpoint.remove_state()
        training_metrics = model.create_evaluation(
            monitor.data.score_model(model), model.lam / monitor.data.weight_unit
        )
    if as_json:
        summary.print_json_report(model, training_metrics, description, saved_path)
    else:
        summary.print_report(model, training_metrics, saved_path)


def _parse_validation(
    text: str | None, read_settings: options.ReadSettings
) -> float | Callable | None:
    if text is None:
        return None
    try:
        return float(text)
    except ValueError:
        settings = read_settings | {"target_file": None, "sheet": None}
        return partial(load_data, Path(text), settings, prefers_test_set=True)


@contextmanager
def _handle_stop_signals(monitor: TrainingMonitor) -> Iterator[list[int]]:
    """Turn the first stop signal into `KeyboardInterrupt`, and yield the signals received.

    A library may swallow that exception, so the training loop also checks the monitor's flag. Later
    signals are ignored while the model is being saved.
    """
    signals: list[int] = []

    def handle_signal(number: int, _: object) -> None:
        signals.append(number)
        monitor.is_interrupted = True
        if not isinstance(sys.exception(), KeyboardInterrupt):
            raise KeyboardInterrupt

    is_main_thread = threading.current_thread() is threading.main_thread()
    previous = {
        number: signal.signal(number, handle_signal) for number in STOP_SIGNALS if is_main_thread
    }
    try:
        yield signals
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _save_interrupted_run(monitor: TrainingMonitor, out: Path | None) -> None:
    if threading.current_thread() is threading.main_thread():
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
    if (model := monitor.build_best_model()) is None:
        output.print_stderr("Interrupted before training began.")
        return
    monitor.save_checkpoint()
    path = save_model(model, out, always_backs_up=True)
    output.print_stderr(
        f"Interrupted {monitor.describe_stage()}. The best weights so far are in {path}."
    )
    if monitor.checkpoint is not None:
        option = "" if out is None else f" --out {shlex.quote(str(out))}"
        output.print_stderr(f"To resume: bpfast train --resume{option}")
