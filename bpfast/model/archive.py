"""The container of model files and checkpoints: an `.npz` archive with a JSON header."""

from __future__ import annotations

import json
import re
import zipfile
from pathlib import Path
from typing import BinaryIO

import numpy as np

from bpfast.errors import InputError
from bpfast.model.migrations import FORMAT, migrate_fields
from bpfast.system.atomic import FilePath
from bpfast.system.limits import require_memory

HEADER_MEMBER = "bpfast"


def write_archive(file: BinaryIO, fields: dict) -> None:
    """Write each array in `fields` as a member, and all other values as the JSON header."""
    arrays = {name: value for name, value in fields.items() if isinstance(value, np.ndarray)}
    header = {name: value for name, value in fields.items() if name not in arrays}
    arrays = {HEADER_MEMBER: np.frombuffer(json.dumps(header).encode(), np.uint8)} | arrays
    # In NumPy 2.0, `savez` would store its `allow_pickle` argument as an array.
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def is_model_file(path: FilePath) -> bool:
    """The header is the first member, so even a truncated file is recognised.

    Under NumPy 2.0, format 1 had a stray `allow_pickle` member before it.
    """
    with Path(path).open("rb") as file:
        head = file.read(300)
    return re.match(rb"(?s)PK.{28}(allow_pickle\.npy.*PK.{28})?bpfast\.npy", head) is not None


def read_archive(path: FilePath) -> dict:
    """Return the fields, migrated to the current format."""
    try:
        with zipfile.ZipFile(path) as archive:
            require_memory(sum(member.file_size for member in archive.infolist()), str(path))
        with np.load(path, allow_pickle=False) as archive:
            header = json.loads(archive[HEADER_MEMBER].tobytes())
            if header["format"] > FORMAT:
                raise InputError(
                    f"{path} has model format {header['format']}, and this bpfast reads up to "
                    f"{FORMAT}. Upgrade bpfast"
                )
            names = set(archive.files) - {HEADER_MEMBER, "allow_pickle"}
            return migrate_fields(header | {name: archive[name] for name in names})
    except (InputError, FileNotFoundError, PermissionError):
        raise
    except Exception as error:  # zipfile, json and NumPy each raise errors of their own.
        raise create_damaged_error(path, error) from None


def create_damaged_error(source: FilePath, cause: Exception) -> InputError:
    return InputError(f"{source} is damaged ({cause}). Use another copy, or train again")
