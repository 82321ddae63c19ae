"""Notes on what a reader dropped, imputed or corrected: one line for each kind of event."""

from __future__ import annotations

import os
import sys
import warnings
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from traceback import walk_stack
from typing import SupportsInt

from bpfast.text import escape_control_characters, join_truncated


class Diagnostics:
    """Counts events by their message template.

    In a template, `{n}` is the count, `{s}` its plural suffix, `{all}` every subject, and `{some}`
    the first few subjects.
    """

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._subjects: dict[str, dict[str, None]] = {}

    def add(self, template: str, subjects: Iterable[str] = (), count: SupportsInt = 1) -> None:
        if count:
            self._counts[template] += int(count)
            self._subjects.setdefault(template, {}).update(dict.fromkeys(subjects))

    def merge(self, other: Diagnostics) -> Diagnostics:
        merged = Diagnostics()
        for diagnostics in self, other:
            for template, count in diagnostics._counts.items():
                merged.add(template, diagnostics._subjects[template], count)
        return merged

    def format_notes(self) -> list[str]:
        notes = []
        for template, subjects in self._subjects.items():
            count = self._counts[template] if "{n}" in template else len(subjects)
            suffix = "" if count == 1 else "s"
            names = {"all": ", ".join(subjects), "some": join_truncated(subjects)}
            notes.append(template.format(n=f"{count:,}", s=suffix, **names))
        return notes

    def emit_warnings(self) -> None:
        for note in self.format_notes():
            warn_caller(note)


def warn_caller(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning that points to the first caller outside this package."""
    package_directory, stack_level = f"{Path(__file__).parent}{os.sep}", 1
    for frame, _ in walk_stack(sys._getframe()):
        if not frame.f_code.co_filename.startswith(package_directory):
            break
        stack_level += 1
    warnings.warn(escape_control_characters(message), category, stacklevel=stack_level)
