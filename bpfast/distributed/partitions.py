"""Data in partitions, and map and reduce over them. Local data is a single partition."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Generic, TypeVar

from bpfast.errors import DistributedDataError, EmptyDataError

Partition = TypeVar("Partition", covariant=True)
Result = TypeVar("Result")


def is_dask(values: object) -> bool:
    return hasattr(values, "__dask_graph__")


class Partitions(ABC, Generic[Partition]):
    """Each method calls `function(partition, *arguments)` where the partition is stored.

    A result of None is an empty partition, which later calls skip.
    """

    local: Partition | None  # The only partition, if the data is in this process.

    def get_local(self) -> Partition:
        if self.local is None:
            raise DistributedDataError
        return self.local

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def map_partitions(
        self, function: Callable[..., Result | None], *arguments: object
    ) -> Partitions[Result]:
        """Leave each result with its partition."""

    @abstractmethod
    def map_pairs(
        self, function: Callable[..., Result | None], other: Partitions[object]
    ) -> Partitions[Result]:
        """Call `function` on each partition and the corresponding one of `other`."""

    @abstractmethod
    def gather_results(self, function: Callable[..., Result], *arguments: object) -> list[Result]:
        """Return the results, in the order of the partitions."""

    @abstractmethod
    def map_reduce(
        self,
        function: Callable[..., Result | None],
        merge: Callable[[Result, Result], Result],
        *arguments: object,
    ) -> Result:
        """Return the results merged in a fixed order."""


class LocalPartition(Partitions[Partition]):
    def __init__(self, partition: Partition) -> None:
        self.local = partition

    def __len__(self) -> int:
        return 1

    def map_partitions(
        self, function: Callable[..., Result | None], *arguments: object
    ) -> Partitions[Result]:
        return LocalPartition(require_result(function(self.local, *arguments)))

    def map_pairs(
        self, function: Callable[..., Result | None], other: Partitions[object]
    ) -> Partitions[Result]:
        return self.map_partitions(function, other.local)

    def gather_results(self, function: Callable[..., Result], *arguments: object) -> list[Result]:
        return [function(self.local, *arguments)]

    def map_reduce(
        self,
        function: Callable[..., Result | None],
        merge: Callable[[Result, Result], Result],
        *arguments: object,
    ) -> Result:
        return require_result(function(self.local, *arguments))


def require_result(result: Result | None) -> Result:
    if result is None:
        raise EmptyDataError("there are no examples")
    return result
