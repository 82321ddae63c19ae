"""The base of the line-search methods, which differ only in how they choose each direction."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numba
import numpy as np

from bpfast.errors import DivergedError
from bpfast.kernels.compiling import compile_callback
from bpfast.network import Network
from bpfast.objective import NetworkCost
from bpfast.optimizers import SolverState, line_search
from bpfast.optimizers.centring import build_layer_input_means
from bpfast.optimizers.search_state import (
    METHOD_SCALAR_COUNT,
    MUTABLE_FIELDS,
    POINT,
    ROW_MULTIPLE,
    SHARED_ROW_COUNT,
    THETA,
    THETA_GRADIENT,
    TRIAL,
    SearchState,
)
from bpfast.optimizers.stopping import (
    MAX_ITERATIONS,
    STOP_REASONS_BY_CODE,
    StoppingCriteria,
    StopReason,
)
from bpfast.system.buffers import allocate_aligned_zeros, get_address, round_up
from bpfast.system.limits import require_memory

TEMPORARY_VECTOR_COUNT = 4  # copies of theta and the gradient outside V, for the memory check


class _SearchFunction(NamedTuple):
    address: int
    call: Callable[[int, int], None]
    owner: object  # keeps the machine code alive


@functools.cache
def _compile_search_function(function: Callable[[SearchState, int], None]) -> _SearchFunction:
    compiled = compile_callback(
        function, "", (numba.from_dtype(np.dtype(SearchState)), numba.int64)
    )
    prototype = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)
    return _SearchFunction(compiled.address, prototype(compiled.address), compiled)


@dataclass(frozen=True)
class LineSearchMethod:
    gtol: float = 0.0  # converged when no gradient entry exceeds this in magnitude

    name: ClassVar[str]
    step_name: ClassVar[str] = "iteration"
    wolfe_constants: ClassVar[tuple[float, float]]  # c1 (sufficient decrease) and c2 (curvature)
    extra_row_count: ClassVar[int] = 0
    uses_centring: ClassVar[bool] = False
    uses_minibatches: ClassVar[bool] = False
    supports_custom_loss: ClassVar[bool] = True
    supports_classification: ClassVar[bool] = True
    max_weight_count: ClassVar[float] = np.inf

    @staticmethod
    def update_direction(search: SearchState, _: int) -> None:
        """Set DIRECTION, `search.slope` and the initial `search.step`. This is compiled by Numba.

        GRADIENT is from the start of the last line search, and TRIAL_GRADIENT from its end. A
        non-negative slope restarts the method with steepest descent.
        """
        raise NotImplementedError

    def create_stopping_criteria(self, iters: int | None) -> StoppingCriteria:
        if iters is None:
            return StoppingCriteria(
                MAX_ITERATIONS, window=20, ftol=1e-3, min_cost_scale=1e-4, max_stalled_steps=50
            )
        return StoppingCriteria(iters, window=20)

    def check_memory(self, network: Network, row_count: int) -> None:
        vector_count = SHARED_ROW_COUNT + self.extra_row_count + TEMPORARY_VECTOR_COUNT
        byte_count = vector_count * network.weight_count * np.dtype(float).itemsize
        require_memory(byte_count, f"training a {network} network with {self.name}")

    def create_solver(
        self, objective: NetworkCost, theta: np.ndarray, seed: int, criteria: StoppingCriteria
    ) -> LineSearchSolver:
        return LineSearchSolver(self, objective, theta)


class LineSearchSolver:
    """Drives the compiled search from Python, evaluating the objective at each trial point."""

    def __init__(self, method: LineSearchMethod, objective: NetworkCost, theta: np.ndarray) -> None:
        self.lam = objective.lam
        self.objective, weight_count, dtype = objective, len(theta), objective.dtype
        row_count, row_stride = (
            SHARED_ROW_COUNT + method.extra_row_count,
            round_up(weight_count, ROW_MULTIPLE),
        )
        vectors = allocate_aligned_zeros(
            row_count * row_stride + METHOD_SCALAR_COUNT, np.dtype(float)
        )
        self._memory, self._V = (
            vectors,
            vectors[: row_count * row_stride].reshape(row_count, row_stride),
        )
        self._theta = self._V[THETA].view(dtype)[:weight_count]
        advance_function = _compile_search_function(line_search.advance_search)
        self._advance_search = advance_function.call
        self.search = search = SearchState(
            vectors=get_address(vectors),
            row_count=row_count,
            row_stride=row_stride,
            weight_count=weight_count,
            is_float32=dtype == np.float32,
            direction_function=_compile_search_function(method.update_direction).address,
            advance_function=advance_function.address,
            gtol=method.gtol,
        )
        search.sufficient_decrease, search.curvature = method.wolfe_constants
        self.search_address = ctypes.addressof(search)
        self._theta[:] = self._V[TRIAL, :weight_count] = theta
        if method.uses_centring:
            network = objective.network
            sizes, means = (
                np.array(network.sizes),
                build_layer_input_means(network, objective.input_means),
            )
            self._centring_arrays = sizes, means  # keeps them alive
            search.layer_sizes, search.input_means = get_address(sizes), get_address(means)
            search.centred_layer_count = 1 if len(means) == sizes[0] else len(sizes) - 1
            self._advance_search(self.search_address, line_search.CENTRE_TRIAL)
        self._V[POINT] = self._V[TRIAL]

    @property
    def cost(self) -> float:
        return self.search.cost if self.search.evaluation_count else math.nan

    @property
    def evaluation_count(self) -> int:
        return self.search.evaluation_count

    @property
    def theta(self) -> np.ndarray:
        self._V[TRIAL] = self._V[POINT]
        self._advance_search(self.search_address, line_search.UNCENTRE_TRIAL)
        return self._V[TRIAL, : len(self._theta)].astype(self._theta.dtype)

    def run_iteration(self) -> StopReason | None:
        search, theta = self.search, self._theta
        iteration, gradient = (
            search.iterations,
            self._V[THETA_GRADIENT].view(theta.dtype)[: len(theta)],
        )
        while not search.stop_code:
            search.trial_cost, gradient[:] = self.objective(theta)
            self._advance_search(self.search_address, line_search.ADVANCE)
            if search.iterations > iteration:
                return None
        return self.get_stop_reason()

    def get_stop_reason(self) -> StopReason | None:
        """Return why the search has stopped, or raise `DivergedError` for a non-finite cost."""
        if self.search.stop_code == line_search.NOT_FINITE:
            self.check_divergence(None)
        return STOP_REASONS_BY_CODE[self.search.stop_code]

    def reduce_learning_rate(self) -> bool:
        return False

    def check_divergence(self, theta: np.ndarray | None) -> None:
        if theta is None:  # the cost decreases monotonically, so accepted weights never diverge
            raise DivergedError.from_non_finite_cost()

    def get_state(self) -> SolverState:
        return {
            "vectors": self._memory.copy(),
            "numbers": [getattr(self.search, name) for name in MUTABLE_FIELDS],
        }

    def restore_state(self, state: SolverState) -> None:
        self._memory[:] = state["vectors"]  # assigning in place checks the shape
        for name, value in zip(MUTABLE_FIELDS, state["numbers"], strict=True):
            setattr(self.search, name, value)
