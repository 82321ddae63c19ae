"""Optimisers. To add one, write its module and add an entry to `OPTIMIZERS`."""

from __future__ import annotations

import dataclasses
import functools
import pkgutil
from typing import TYPE_CHECKING, ClassVar, Protocol

from bpfast.errors import require_choice

if TYPE_CHECKING:
    import numpy as np

    from bpfast.network import Network
    from bpfast.objective import NetworkCost
    from bpfast.optimizers.stopping import StoppingCriteria, StopReason

# By name: the path of the class, and the defaults that `--help` shows without importing it.
OPTIMIZERS: dict[str, tuple[str, dict[str, float]]] = {
    "lbfgs": ("lbfgs:LBFGS", {}),
    "cg": ("conjugate_gradients:ConjugateGradients", {}),
    "lm": ("levenberg_marquardt:LevenbergMarquardt", {}),
    "adam": ("adam:Adam", {"learning_rate": 0.003}),
    "sgd": ("sgd:SGD", {"learning_rate": 0.05}),
}

SolverState = dict  # values are arrays or JSON-serialisable


class Optimizer(Protocol):
    """An optimisation method's settings, as a frozen dataclass."""

    name: ClassVar[str]
    step_name: ClassVar[str]  # the name of one step: "iteration" or "epoch"
    uses_minibatches: ClassVar[bool]
    supports_custom_loss: ClassVar[bool]
    supports_classification: ClassVar[bool]
    max_weight_count: ClassVar[float]

    def create_stopping_criteria(self, iters: int | None) -> StoppingCriteria:
        """Return criteria that run `iters` steps, or if it is None, run until convergence."""

    def check_memory(self, network: Network, row_count: int) -> None:
        """Raise `InputError` if `network` is too large to train on `row_count` examples."""

    def create_solver(
        self, objective: NetworkCost, theta: np.ndarray, seed: int, criteria: StoppingCriteria
    ) -> Solver: ...


class Solver(Protocol):
    """The running state of an optimiser."""

    @property
    def cost(self) -> float: ...

    @property
    def evaluation_count(self) -> int: ...

    @property
    def lam(self) -> float:
        """The objective's λ, unless the solver estimates its own."""

    @property
    def theta(self) -> np.ndarray:
        """A copy of the weights."""

    def run_iteration(self) -> StopReason | None:
        """Run one iteration and return None, or return the reason why none is possible."""

    def reduce_learning_rate(self) -> bool:
        """Lower the learning rate after a plateau, if supported. Return whether it did."""

    def check_divergence(self, theta: np.ndarray | None) -> None:
        """Raise `DivergedError` if `theta` has diverged, or if it is None (a non-finite cost)."""

    def get_state(self) -> SolverState:
        """Return a copy of the state between iterations, from which a run resumes bitwise."""

    def restore_state(self, state: SolverState) -> None: ...


def create_optimizer(name: str, /, **settings: object) -> Optimizer:
    """Create the optimiser `name`. Each of `settings` must be in `list_settings(name)`."""
    optimizer_class = get_optimizer_class(name)
    _, defaults = OPTIMIZERS[name]
    return optimizer_class(**defaults | settings)


@functools.cache
def list_settings(name: str) -> frozenset[str]:
    """Return the names of the settings that the optimiser `name` takes."""
    return frozenset(field.name for field in dataclasses.fields(get_optimizer_class(name)))  # type: ignore[arg-type]


def get_optimizer_class(name: str) -> type[Optimizer]:
    require_choice("optimizer", name, OPTIMIZERS)
    class_path, _ = OPTIMIZERS[name]
    return pkgutil.resolve_name(f"{__name__}.{class_path}")
