"""Partitions that are stored on the workers of a Dask cluster."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from bpfast.distributed.partitions import Partition, Partitions, Result, require_result
from bpfast.errors import is_command_line
from bpfast.system.forking import is_single_threaded

if TYPE_CHECKING:
    from dask.delayed import Delayed
    from dask.typing import Key
    from distributed import Client, Future, Scheduler

MERGE_FAN_IN = 8
WORKER_POLL_SECONDS = 1


def call_single_threaded(function: Callable[..., Result], *arguments: object) -> Result:
    """Dask runs a task on each core, so a task must not start threads."""
    context = contextvars.copy_context()
    context.run(is_single_threaded.set, True)
    return context.run(function, *arguments)


def _run_task(
    function: Callable[..., Result], uses_flags: bool, *partitions: object, arguments: tuple
) -> Result | None:
    if partitions[0] is None:
        return None
    context = contextvars.copy_context()
    context.run(is_command_line.set, uses_flags)
    return context.run(call_single_threaded, function, *partitions, *arguments)


def _merge_results(
    results: list[Result | None], merge: Callable[[Result, Result], Result]
) -> Result | None:
    present = [result for result in results if result is not None]
    return functools.reduce(merge, present) if present else None


def _wait_for_futures(client: Client, futures: list[Future], workers: set[str]) -> bool:
    """Return True when `futures` are done, or False as soon as one of `workers` has died."""
    while workers <= client.nthreads().keys():
        with contextlib.suppress(TimeoutError):
            for future in futures:  # `distributed.wait` would need a default client.
                future.exception(timeout=WORKER_POLL_SECONDS)
            return True
    return False


def _clear_restrictions(keys: list[Key], dask_scheduler: Scheduler) -> None:
    """Allow the tasks of `keys`, and all that they depend on, to run on any worker."""
    pending, visited = [dask_scheduler.tasks[key] for key in keys], set()
    while pending:
        task = pending.pop()
        visited.add(task.key)
        pending += [dependency for dependency in task.dependencies if dependency.key not in visited]
    dask_scheduler.set_restrictions(dict.fromkeys(visited, ()))


class DaskPartitions(Partitions[Partition]):
    """A future for each partition. Dask recomputes one that is lost with its worker."""

    local = None

    def __init__(self, client: Client, futures: Sequence[Future]) -> None:
        self.client, self.futures = client, list(futures)

    @classmethod
    def from_delayed(cls, client: Client, delayed: Sequence[Delayed]) -> DaskPartitions:
        """Assign the partitions round-robin. They never move, so an imbalance would persist."""
        threads = client.nthreads().items()
        slots = sorted((slot, worker) for worker, count in threads for slot in range(count))
        futures: list = [None] * len(delayed)
        for index, (_, worker) in enumerate(slots[: len(delayed)]):
            futures[index :: len(slots)] = client.compute(
                list(delayed[index :: len(slots)]),
                workers=[worker],
                allow_other_workers=True,
                optimize_graph=False,
            )
        # Once every worker has died, Dask never runs a task that prefers one of them. So the
        # preference must not outlive the first computation.
        if _wait_for_futures(client, futures, {worker for _, worker in slots}):
            client.run_on_scheduler(_clear_restrictions, [future.key for future in futures])
            return cls(client, futures)
        client.cancel(futures)
        return cls(client, client.compute(list(delayed), optimize_graph=False))

    @classmethod
    def from_arguments(
        cls, client: Client, create_partition: Callable[..., Result | None], arguments: Sequence
    ) -> DaskPartitions[Result]:
        """Create a partition from each of `arguments`."""
        import dask

        task = functools.partial(_run_task, create_partition, is_command_line.get(), arguments=())
        delayed_task = dask.delayed(task, name="create-partition", pure=False)
        return cls.from_delayed(client, [delayed_task(argument) for argument in arguments])

    def __len__(self) -> int:
        return len(self.futures)

    def _submit_tasks(
        self, function: Callable[..., Result | None], inputs: list[list[Future]], arguments: tuple
    ) -> DaskPartitions[Result]:
        task = functools.partial(_run_task, function, is_command_line.get())
        futures = self.client.map(task, *inputs, arguments=arguments, pure=False)
        return DaskPartitions(self.client, futures)

    def map_partitions(
        self, function: Callable[..., Result | None], *arguments: object
    ) -> DaskPartitions[Result]:
        return self._submit_tasks(function, [self.futures], arguments)

    def map_pairs(
        self, function: Callable[..., Result | None], other: Partitions[object]
    ) -> DaskPartitions[Result]:
        assert isinstance(other, DaskPartitions)
        return self._submit_tasks(function, [self.futures, other.futures], ())

    def gather_results(self, function: Callable[..., Result], *arguments: object) -> list[Result]:
        results = self.client.gather(self.map_partitions(function, *arguments).futures)
        return [result for result in results if result is not None]

    def map_reduce(
        self,
        function: Callable[..., Result | None],
        merge: Callable[[Result, Result], Result],
        *arguments: object,
    ) -> Result:
        """The tree of merges is fixed, so the loss of a worker does not change the result."""
        level = self.map_partitions(function, *arguments).futures
        while len(level) > MERGE_FAN_IN:
            starts = range(0, len(level), MERGE_FAN_IN)
            groups = [level[start : start + MERGE_FAN_IN] for start in starts]
            level = self.client.map(_merge_results, groups, merge=merge, pure=False)
        return require_result(_merge_results(self.client.gather(level), merge))
