"""The base of the minibatch methods: epochs, shuffling and learning-rate schedules."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from bpfast import kernels
from bpfast.errors import DistributedDataError, DivergedError, InputError, format_option
from bpfast.kernels.tiled.arguments import KernelArguments
from bpfast.kernels.tiled.memory import Pointer
from bpfast.kernels.tiled.minibatch import EpochRunner, UpdateRule
from bpfast.network import Network
from bpfast.objective import NetworkCost
from bpfast.optimizers import SolverState
from bpfast.optimizers.minibatch_settings import MinibatchSettings
from bpfast.optimizers.stopping import MAX_EPOCHS, StoppingCriteria
from bpfast.system.buffers import allocate_aligned_zeros
from bpfast.system.limits import require_memory

MIN_LEARNING_RATE = 1e-6  # the adaptive schedule stops at this rate
ADAPTIVE_RATE_DIVISOR = 5
SEQUENTIAL_READ_BYTES, SHUFFLE_WINDOW_BYTES = 2**20, 2**28  # for memory-mapped data


@dataclass(frozen=True)
class MinibatchMethod(MinibatchSettings):
    name: ClassVar[str]
    step_name: ClassVar[str] = "epoch"
    uses_minibatches: ClassVar[bool] = True
    supports_custom_loss: ClassVar[bool] = False
    supports_classification: ClassVar[bool] = True
    max_weight_count: ClassVar[float] = np.inf
    moment_count: ClassVar[int]  # state values per weight

    @property
    def hyperparameters(self) -> tuple[float, ...]:
        """The values that `update_weights` reads from `args.minibatch.hyperparameters`."""
        raise NotImplementedError

    @staticmethod
    def update_weights(
        args: KernelArguments, gradient: Pointer, start: int, count: int, update_number: int
    ) -> None:
        """Update `count` weights from index `start`. `update_number` counts batches from 1.

        This is compiled by Numba.
        """
        raise NotImplementedError

    def create_stopping_criteria(self, iters: int | None) -> StoppingCriteria:
        if iters is None:
            return StoppingCriteria(MAX_EPOCHS, tol=1e-4, max_stalled_steps=10)
        return StoppingCriteria(iters, tol=1e-4)

    def check_memory(self, network: Network, row_count: int) -> None:
        item_count = 6 * network.weight_count + 3 * min(self.batch_size, row_count) * sum(
            network.sizes
        )
        require_memory(
            item_count * np.dtype(float).itemsize, f"training a {network} network with {self.name}"
        )

    def create_solver(
        self, objective: NetworkCost, theta: np.ndarray, seed: int, criteria: StoppingCriteria
    ) -> MinibatchSolver:
        if objective.kernel != "tiled":
            raise InputError(
                f"{format_option('optimizer', self.name)} needs the tiled kernel, "
                f"not {format_option('kernel', objective.kernel)}"
            )
        try:
            return MinibatchSolver(self, objective, theta, seed, criteria.max_iterations)
        except DistributedDataError:
            raise InputError(
                f"{self.name} cannot run on a cluster, because each minibatch would need a "
                f"network round trip. Use {format_option('optimizer', 'lbfgs')} or "
                f"{format_option('optimizer', 'cg')}"
            ) from None


class MinibatchSolver:
    """Runs one epoch per step. `cost` is the mean of its batches' costs before their updates."""

    def __init__(
        self,
        method: MinibatchMethod,
        objective: NetworkCost,
        theta: np.ndarray,
        seed: int,
        epoch_count: int,
    ) -> None:
        self.method, self.objective = method, objective
        self.initial_theta, self.last_epoch = theta, epoch_count
        self.samples = samples = objective.samples
        network, dtype = objective.network, samples.dtype
        self.point = allocate_aligned_zeros(network.weight_count, dtype)
        self.point[:] = network.validate_theta(theta)
        self.moments = np.zeros((method.moment_count, network.weight_count), dtype)
        self.generator = np.random.default_rng([seed, 1])
        self.cost, self.evaluation_count, self.lam = math.nan, 0, objective.lam
        self.update_count = self.examples_seen = self.rate_reduction_count = 0

        self.shuffled_indices = np.empty(samples.row_count, np.int64) if method.shuffle else None
        self.batch_size = batch_size = min(method.batch_size, samples.row_count)
        # Unless `lambda_per_batch`, scale λ so that the batch costs average to the full cost.
        lam = objective.lam * (1 if method.lambda_per_batch else batch_size / samples.row_count)
        update_rule = UpdateRule(
            method.update_weights, method.hyperparameters, self.point, self.moments
        )
        epoch_samples = (
            samples._replace(row_indices=self.shuffled_indices) if method.shuffle else samples
        )
        self.epoch_runner = EpochRunner(
            network,
            epoch_samples,
            update_rule,
            batch_size=batch_size,
            lam=lam,
            dropout=method.dropout,
            threads=objective.threads,
        )

    @property
    def theta(self) -> np.ndarray:
        return self.point.copy()

    @property
    def learning_rate(self) -> float:
        method = self.method
        if method.schedule == "invscaling":
            return method.learning_rate / (self.examples_seen + 1) ** method.invscaling_power
        if method.schedule == "linear":  # decays to nearly 0 at the last epoch
            return method.learning_rate * (1 - self.evaluation_count / self.last_epoch)
        return method.learning_rate / ADAPTIVE_RATE_DIVISOR**self.rate_reduction_count

    def run_iteration(self) -> None:
        if self.shuffled_indices is not None:
            self._shuffle_rows(self.shuffled_indices)
        dropout_seed = int(self.generator.integers(2**32)) if self.method.dropout else 0
        loss, penalty = self.epoch_runner.run_epoch(
            self.learning_rate, self.update_count, dropout_seed
        )
        self.cost = loss * self.method.loss_scale + penalty
        self.update_count += math.ceil(self.samples.row_count / self.batch_size)
        self.examples_seen += self.samples.row_count
        self.evaluation_count += 1
        if not math.isfinite(self.cost):
            self.check_divergence(None)

    def _shuffle_rows(self, shuffled_indices: np.ndarray) -> None:
        samples, generator = self.samples, self.generator
        rows = np.arange(samples.row_count) if samples.row_indices is None else samples.row_indices
        if not (samples.is_memory_mapped and samples.X.nbytes > SHUFFLE_WINDOW_BYTES):
            shuffled_indices[:] = rows
            generator.shuffle(shuffled_indices)
            return
        # Disks need sequential reads: permute contiguous segments, then shuffle within windows.
        row_bytes, position = samples.X.strides[0], 0
        segments = np.array_split(
            rows, math.ceil(len(rows) / max(1, SEQUENTIAL_READ_BYTES // row_bytes))
        )
        for index in generator.permutation(len(segments)):
            shuffled_indices[position : position + len(segments[index])] = segments[index]
            position += len(segments[index])
        window_count = math.ceil(len(rows) * row_bytes / SHUFFLE_WINDOW_BYTES)
        for window in np.array_split(shuffled_indices, window_count):
            generator.shuffle(window)

    def reduce_learning_rate(self) -> bool:
        can_reduce = self.method.schedule == "adaptive" and self.learning_rate > MIN_LEARNING_RATE
        if can_reduce:
            self.rate_reduction_count += 1
        return can_reduce

    def check_divergence(self, theta: np.ndarray | None) -> None:
        limit = self.method.divergence_ratio
        is_stable = theta is not None and np.isfinite(theta).all()
        if theta is not None and is_stable and limit:
            loss = self._compute_mean_loss(theta)
            is_stable = loss <= limit or loss <= limit * self._compute_mean_loss(self.initial_theta)
        if not is_stable:
            raise DivergedError(
                f"training diverged at a learning rate of {self.method.learning_rate:g}. "
                f"Lower {format_option('learning_rate')}, or scale the data"
            )

    def _compute_mean_loss(self, theta: np.ndarray) -> float:
        evaluator = kernels.create_evaluator(
            self.objective.network, self.samples, self.objective.threads
        )
        try:
            blocks = evaluator.iterate_outputs(theta.astype(self.point.dtype))
            return sum(float(losses.sum()) for *_, losses in blocks) / self.objective.total_weight
        except DivergedError:
            return math.inf

    def get_state(self) -> SolverState:
        return {
            "point": self.point.copy(),
            "moments": self.moments.copy(),
            "counts": [
                self.cost,
                self.evaluation_count,
                self.update_count,
                self.examples_seen,
                self.rate_reduction_count,
            ],
            "last_epoch": self.last_epoch,
            "generator": dict(self.generator.bit_generator.state),
        }

    def restore_state(self, state: SolverState) -> None:
        if self.method.schedule == "linear" and state["last_epoch"] != self.last_epoch:
            raise InputError(
                f"{format_option('schedule', 'linear')} depends on the epoch count, so resume with "
                f"{format_option('iters', state['last_epoch'])}, not {self.last_epoch}"
            )
        self.point[:], self.moments[:] = state["point"], state["moments"]
        (
            self.cost,
            self.evaluation_count,
            self.update_count,
            self.examples_seen,
            self.rate_reduction_count,
        ) = state["counts"]
        self.generator.bit_generator.state = state["generator"]
