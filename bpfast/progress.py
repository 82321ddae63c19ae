"""The progress display on standard error.

By default it appears only in a terminal or a notebook. Set `bpfast.progress.shown` to True or False
to override that.
"""

from __future__ import annotations

import shutil
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from bpfast.text import escape_control_characters

if TYPE_CHECKING:
    from tqdm import tqdm

shown: bool | None = None
delay_seconds = 1.5  # A shorter task is never displayed.
REDRAW_SECONDS = 0.2
LOG_SECONDS = 2.0  # The interval between lines on a stream that cannot be redrawn.

_printed_notes: set[str] = set()
_display_lock = threading.Lock()  # Held by the one task that is displayed.
_stream_lock = threading.RLock()
_open_bars: list[tqdm] = []


class Status:
    """A running task. `detail` is any object whose `str` describes the task's progress."""

    def __init__(self, title: str) -> None:
        self.title = title
        self.detail: object = ""
        self.subtask: Status | None = None

    def __str__(self) -> str:
        return str(self.subtask or f"{self.title} {self.detail}".rstrip())


_current_status: ContextVar[Status | None] = ContextVar("current_status", default=None)


def _can_redraw() -> bool:
    return sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules)


def _is_enabled() -> bool:
    return _can_redraw() if shown is None else shown


@contextmanager
def pause_progress() -> Iterator[None]:
    """Clear the progress line, and suspend it while the block prints."""
    with _stream_lock:
        for bar in _open_bars:
            bar.clear()
        yield


def print_note_once(text: str) -> None:
    if text not in _printed_notes and _is_enabled():
        _printed_notes.add(text)
        with pause_progress():
            print(text, file=sys.stderr, flush=True)


@contextmanager
def show_progress(title: str) -> Iterator[Status]:
    """Display a task while the block runs.

    A nested task replaces its parent's line. A concurrent task in another thread is not displayed.
    """
    status, parent, finished = Status(title), _current_status.get(), threading.Event()
    display_thread = None
    if parent is not None:
        parent.subtask = status
    elif _is_enabled() and _display_lock.acquire(blocking=False):
        display = _redraw_status if _can_redraw() else _log_status
        display_thread = threading.Thread(target=display, args=(status, finished), daemon=True)
        display_thread.start()
    token = _current_status.set(status)
    try:
        yield status
    finally:
        _current_status.reset(token)
        if parent is not None:
            parent.subtask = None
        if display_thread is not None:
            finished.set()
            _display_lock.release()
            display_thread.join()


def _poll_status(status: Status, finished: threading.Event, interval: float) -> Iterator[str]:
    start_time, timeout = time.monotonic(), delay_seconds
    while not finished.wait(timeout):
        yield f"{escape_control_characters(status)} ({time.monotonic() - start_time:.0f} s)"
        timeout = interval


def _log_status(status: Status, finished: threading.Event) -> None:
    for line in _poll_status(status, finished, LOG_SECONDS):
        with _stream_lock:
            print(line, file=sys.stderr, flush=True)


def _redraw_status(status: Status, finished: threading.Event) -> None:
    for line in _poll_status(status, finished, REDRAW_SECONDS):
        if not _open_bars:
            _open_bars.append(_create_bar())
        _open_bars[0].set_description_str(line)
    while _open_bars:
        _open_bars.pop().close()


def _create_bar() -> tqdm:
    from tqdm import tqdm

    class Bar(tqdm):
        monitor_interval = 0

    Bar.set_lock(_stream_lock)  # tqdm's own lock would fix the start method of `multiprocessing`.
    # Unlike tqdm's own query, this has a default for a terminal that reports a size of 0.
    columns, lines = shutil.get_terminal_size()
    return Bar(bar_format="{desc}", leave=False, ncols=columns - 1, nrows=lines)
