"""`TrainingMonitor`: the link between a running `train` and a caller that may interrupt it."""

from __future__ import annotations

import time
import zlib
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from bpfast.errors import InputError, format_option
from bpfast.model.archive import create_damaged_error
from bpfast.model.model import Model
from bpfast.training.checkpoint import Checkpoint
from bpfast.training.config import TrainingConfig
from bpfast.training.member import Member
from bpfast.training.network_fit import NetworkFit
from bpfast.training.training_data import TrainingData
from bpfast.training.training_run import TrainingRun

SNAPSHOT_SECONDS = 0.25  # The most work that an interrupt loses, besides the current iteration.
SAVE_SECONDS = 2.0
OVERHEAD_RATIO = 50  # The training time for each unit of time spent on snapshots or on saving.
MIN_SAVED_ROUND = 10**7  # A round of a search is saved from this many examples times weights.


class TrainingMonitor:
    """Tracks the best model so far, and decides when to save the checkpoint, if there is one."""

    def __init__(self, checkpoint: Checkpoint | None = None) -> None:
        self.checkpoint = checkpoint
        self.is_interrupted = False  # The caller sets it, and training raises `KeyboardInterrupt`.
        self.stage = ""  # For a message, such as "while choosing λ".
        self.best_model: Model | None = None
        self.members: dict[str, Member] = checkpoint.members if checkpoint else {}
        self.on_start: Callable[[TrainingData, TrainingConfig | None], None] | None = None
        self._fallback_fit: NetworkFit | None = None

    def start_training(
        self, data: TrainingData, config: TrainingConfig, selects_model: bool
    ) -> None:
        """Called once, when the data is ready."""
        self.data, self._config, self._selects_model = data, config, selects_model
        checkpoint = self.checkpoint
        if (
            checkpoint
            and checkpoint.fingerprint is not None
            and checkpoint.fingerprint != self._compute_fingerprint()
        ):
            raise InputError(
                f"{checkpoint.path} is of a run with other data or options. Give the same ones, or "
                f"start from its weights with {format_option('init')}"
            )
        if self.on_start is not None:
            self.on_start(data, None if selects_model else config)

    def _compute_fingerprint(self) -> int:
        """Return a CRC-32 of the data and the configuration, except for `iters` and `threads`."""
        config, data = self._config, self.data
        config = replace(config, stopping=config.stopping._replace(max_iterations=0), threads=None)
        validation = data.validation_set and data.validation_set.compute_checksum()
        settings = (
            config,
            self._selects_model,
            data.scaled_output,
            data.training_set.dtype,
            validation,
        )
        weights = (
            b"" if config.initial_theta is None else np.asarray(config.initial_theta).tobytes()
        )
        return zlib.crc32(repr(settings).encode() + weights, data.training_set.compute_checksum())

    def check_interrupted(self) -> None:
        if self.is_interrupted:
            raise KeyboardInterrupt

    def register_fallback_fit(self, fit: NetworkFit) -> None:
        """Remember an unfinished fit, in case of an interrupt before any fit has finished."""
        self._fallback_fit = self._fallback_fit or fit

    def finish_round(self, best_model: Model, work: float) -> None:
        """Called after each round of a search. `work` is in examples times weights."""
        self.best_model, self._fallback_fit = best_model, None
        self.check_interrupted()
        if work > MIN_SAVED_ROUND:
            self.save_checkpoint()

    def attach_checkpoint(self, fit: NetworkFit) -> Callable[[TrainingRun], None] | None:
        """Restore the final fit from the checkpoint, and return the callback that saves it."""
        checkpoint, run = self.checkpoint, fit.run
        self.best_model, self._fallback_fit, self.stage = None, fit, ""
        if checkpoint is None or run is None:
            return None
        if checkpoint.run_state:
            try:
                run.restore_state(checkpoint.run_state)
            except InputError:
                raise
            except (KeyError, TypeError, ValueError) as error:
                raise create_damaged_error(checkpoint.path, error) from None
        checkpoint.run_state = run.get_state()
        next_snapshot, next_save = (
            time.monotonic() + SNAPSHOT_SECONDS,
            time.monotonic() + SAVE_SECONDS,
        )

        def take_snapshot(run: TrainingRun) -> None:
            nonlocal next_snapshot, next_save
            self.check_interrupted()
            if (start_time := time.monotonic()) < next_snapshot:
                return
            checkpoint.run_state, now = run.get_state(), time.monotonic()
            next_snapshot = now + max(SNAPSHOT_SECONDS, OVERHEAD_RATIO * (now - start_time))
            if now >= next_save:
                next_save = now + max(SAVE_SECONDS, OVERHEAD_RATIO * self.save_checkpoint())

        return take_snapshot

    def describe_stage(self) -> str:
        return self.stage or f"at {self._fallback_fit and self._fallback_fit.run}"

    def build_best_model(self) -> Model | None:
        if self.best_model is None and self._fallback_fit is not None:
            return self._fallback_fit.build_partial_model()
        return self.best_model

    def save_checkpoint(self) -> float:
        """Return the seconds that writing took. Nothing is written before there is a model."""
        if self.checkpoint is None or (model := self.build_best_model()) is None:
            return 0.0
        if self.checkpoint.fingerprint is None:  # It reads all the data, so a short run skips it.
            self.checkpoint.fingerprint = self._compute_fingerprint()
        start_time = time.monotonic()
        self.checkpoint.save_state(model)
        return time.monotonic() - start_time
