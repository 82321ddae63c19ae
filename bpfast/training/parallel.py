"""Concurrent execution of many fits, with the same results as running them one at a time."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

from bpfast import progress
from bpfast.errors import DivergedError
from bpfast.kernels.threads import choose_thread_count
from bpfast.system.forking import is_single_threaded
from bpfast.training.member import Member
from bpfast.training.network_fit import NetworkFit
from bpfast.training.training_run import run_compiled

MAX_CONCURRENT_WEIGHTS, MAX_CONCURRENT_FITS = 2**17, 256  # They bound the memory of open fits.
# The rest are amounts of work, in examples times weights.
MIN_DIVISIBLE_PASS = 10**8  # A longer pass keeps many cores busy by itself.
MAX_THREADED_PASS = 10**10  # A worker thread sees Ctrl-C only between passes. This one takes 0.5 s.
MAX_UNINTERRUPTIBLE_FIT = 2**31  # Times the iterations. Ctrl-C can wait for a shorter fit to end.


def fit_networks(
    fits: Iterable[NetworkFit],
    fit_count: int,
    max_weight_count: int,
    threads: int | None,
    title: str,
) -> Generator[Member | DivergedError, None, None]:
    """Yield the result of each fit, in order. `fits` is consumed only as memory allows."""
    core_count, pending, finished_count = (
        choose_thread_count(threads, MAX_THREADED_PASS),
        iter(fits),
        0,
    )
    min_per_core = 4 if max_weight_count < MAX_CONCURRENT_WEIGHTS else 1
    max_count = min(MAX_CONCURRENT_FITS, MAX_CONCURRENT_WEIGHTS // max_weight_count)
    batch_size = core_count * max(min_per_core, max_count // core_count)
    with progress.show_progress(title) as status:

        def report_progress(count: int) -> None:
            status.detail = f"{finished_count + count} of {fit_count} fits"

        while batch := list(islice(pending, batch_size)):
            runs = [fit.run for fit in batch if fit.run and fit.run.can_run_compiled(len(batch))]
            if runs:
                run_compiled(runs, threads, report_progress)
            results = []
            for result in _finish_fits(batch, threads, uses_threads=len(runs) < len(batch)):
                results.append(result)
                report_progress(max(len(runs), len(results)))
            finished_count += len(batch)
            yield from results


def _finish_fits(
    fits: Sequence[NetworkFit], threads: int | None, uses_threads: bool
) -> Iterator[Member | DivergedError]:
    """Each fit gets a core, unless a few large ones would leave most cores idle."""
    work, cancelled = max(fit.multiply_add_count for fit in fits), threading.Event()
    core_count = choose_thread_count(threads, work)
    divides_passes = work >= MAX_THREADED_PASS or (
        work > MIN_DIVISIBLE_PASS and 2 * len(fits) <= core_count
    )

    def finish_fit(fit: NetworkFit) -> Member | DivergedError:
        is_short = (
            fit.multiply_add_count * fit.config.stopping.max_iterations < MAX_UNINTERRUPTIBLE_FIT
        )
        try:
            return fit.fit_network(None if is_short else lambda _: cancelled.is_set())
        except DivergedError as error:
            return error

    def finish_fit_on_one_core(fit: NetworkFit) -> Member | DivergedError:
        is_single_threaded.set(True)
        return finish_fit(fit)

    if divides_passes or not uses_threads or min(core_count, len(fits)) <= 1:
        yield from map(finish_fit, fits)
        return
    with ThreadPoolExecutor(core_count) as pool:
        try:
            tasks = [
                pool.submit(contextvars.copy_context().run, finish_fit_on_one_core, f) for f in fits
            ]
            yield from (task.result() for task in tasks)
        except BaseException:  # Ctrl-C must not wait for the fits to finish.
            cancelled.set()
            pool.shutdown(cancel_futures=True)
            raise
