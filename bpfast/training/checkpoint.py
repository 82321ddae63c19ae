"""`Checkpoint`: storage of a partial training run, from which it resumes to the same bits."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from bpfast.errors import InputError, format_option
from bpfast.model.archive import create_damaged_error, read_archive, write_archive
from bpfast.model.model import Model
from bpfast.optimizers import SolverState
from bpfast.system.atomic import find_unused_path, open_atomic, publish_with_backup
from bpfast.training.member import Member

STATE_PREFIX, MEMBER_PREFIX = "state.", "member."
COMMAND_KEY = "bpfast train"


class Checkpoint:
    """The file is a model with more fields. `report_backup` is told where another run's was moved.

    Until the first write, a small JSON file holds the command alone, so that even a run that is
    killed while it reads or compiles can be resumed.
    """

    def __init__(self, model_path: Path, report_backup: Callable[[Path, Path], None]) -> None:
        self.path = model_path.with_name(f"{model_path.name.removesuffix('.npz')}.checkpoint.npz")
        self.command: dict = {}
        self.fingerprint: int | None = None
        self.members: dict[str, Member] = {}  # The finished fits of a search.
        self.run_state: SolverState = {}  # That of the final fit.
        self._command_path, self._report_backup = self.path.with_suffix(".json"), report_backup
        self._own_files: dict[Path, os.stat_result] = {}

    def load_state(self) -> None:
        if (command := self._read_command()) is not None:
            self.command = command
            return
        if not self.path.is_file():
            raise InputError(
                f"there is no run to resume: {self.path} does not exist. "
                f"Give the same {format_option('out')}"
            )
        fields = read_archive(self.path)
        if "fingerprint" not in fields:
            raise InputError(
                f"{self.path} is a model, but not a checkpoint. "
                f"Start from it with {format_option('init')}"
            )
        try:
            self.command, self.fingerprint = fields["command"], fields["fingerprint"]
            self.run_state = _select_prefix(fields, STATE_PREFIX)
            for index, key in enumerate(fields.get("members", ())):
                self.members[key] = Member(**_select_prefix(fields, f"{MEMBER_PREFIX}{index}."))
        except (KeyError, TypeError) as error:
            raise create_damaged_error(self.path, error) from None
        self._own_files[self.path] = self.path.stat()

    def _read_command(self) -> dict | None:
        with suppress(OSError, ValueError, KeyError, TypeError):
            return json.loads(self._command_path.read_bytes())[COMMAND_KEY]
        return None

    def save_command(self) -> None:
        is_foreign = self._command_path.exists() and self._read_command() is None
        if self.fingerprint is None and not is_foreign:
            with open_atomic(self._command_path, self._replace_file) as file:
                file.write(json.dumps({COMMAND_KEY: self.command}).encode())

    def save_state(self, model: Model) -> None:
        fields = model.to_dict() | {"command": self.command, "fingerprint": self.fingerprint}
        fields |= {STATE_PREFIX + name: value for name, value in self.run_state.items()}
        fields["members"] = list(self.members)
        for index, member in enumerate(self.members.values()):
            fields |= {f"{MEMBER_PREFIX}{index}.{k}": v for k, v in member._asdict().items()}
        if self.path in self._own_files and not self._is_own_file(self.path):
            self.path = find_unused_path(self.path)  # A concurrent run has taken the name.
        with open_atomic(self.path, self._publish_state) as file:
            write_archive(file, fields)
        self._remove_file(self._command_path)

    def _publish_state(self, source: Path, path: Path) -> None:
        if self._is_own_file(self.path):
            source.replace(path)
        else:
            for backup_path in publish_with_backup(source, path):
                self._report_backup(self.path, backup_path)
        self._own_files[self.path] = path.stat()

    def _replace_file(self, source: Path, path: Path) -> None:
        self._own_files[self._command_path] = source.stat()
        source.replace(path)

    def _is_own_file(self, path: Path) -> bool:
        with suppress(KeyError, FileNotFoundError):
            own, current = self._own_files[path], path.stat()
            return os.path.samestat(own, current) and own.st_mtime_ns == current.st_mtime_ns
        return False

    def _remove_file(self, path: Path) -> None:
        if self._is_own_file(path):
            path.unlink(missing_ok=True)

    def remove_command(self) -> None:
        self._remove_file(self._command_path)

    def remove_state(self) -> None:
        self._remove_file(self.path)


def _select_prefix(fields: dict, prefix: str) -> dict:
    return {key.removeprefix(prefix): fields[key] for key in fields if key.startswith(prefix)}
