"""Conversion of image files and directories to a `Dataset`."""

from __future__ import annotations

import functools
import os
import re
import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from bpfast import progress
from bpfast.datasets.dataset import Dataset
from bpfast.errors import InputError
from bpfast.io.options import ReadOptions
from bpfast.io.paths import is_hidden
from bpfast.io.streams import wrap_read_errors
from bpfast.preprocessing.images import ImageSpec
from bpfast.system.limits import require_memory

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow renders EPS and WMF with an external program, and cannot decode the others.
UNSUPPORTED_FORMATS = {"EPS", "WMF", "BUFR", "GRIB", "HDF5", "MPEG"}
SIGNATURES = (
    rb"(?s)\x89PNG|\xff\xd8\xff|GIF8[79]a|II\*\0|MM\0\*|RIFF....WEBP|\0\0..ftyp|BM....\0\0\0\0"
)
DATA_SUFFIXES = (
    ".csv",
    ".tsv",
    ".txt",
    ".data",
    ".gz",
    ".parquet",
    ".mat",
    ".npy",
    ".npz",
    ".xlsx",
)
MAX_SIDE = 64
DEFAULT_SIDE = 32  # For images that exceed `MAX_SIDE` or differ in size.
TIFF_SAMPLE_FORMAT_TAG = 339  # The value 1 means unsigned integers.

WHITE_KEY = "bpfast white"
_pixel_limit_lock = threading.Lock()  # `MAX_IMAGE_PIXELS` is global.


class BlankImageError(InputError):
    """The image has no character to classify."""


@functools.cache
def _get_supported_formats() -> dict[str, str]:
    """Map each file suffix to the Pillow format that can decode it."""
    from PIL import Image

    extensions = Image.registered_extensions().items()
    return {
        suffix: name
        for suffix, name in extensions
        if name in Image.OPEN and name not in UNSUPPORTED_FORMATS
    }


def is_image_file(path: Path) -> bool:
    """Detect common formats by their signature, and the others by their suffix."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        if re.match(SIGNATURES, file.read(16)):
            return True
    return (
        path.suffix.lower() not in DATA_SUFFIXES and path.suffix.lower() in _get_supported_formats()
    )


def _open_image(path: Path, min_side: int, file_white: float | None = None) -> Image:
    """Return the image with its EXIF orientation applied and values from 0 to 255.

    A JPEG is decoded at a reduced resolution of at least `min_side` pixels per side.
    """
    import PIL.Image
    from PIL import ImageOps

    # Pillow's pixel limit rejects phone photos, so check the available memory instead.
    with wrap_read_errors(path), _pixel_limit_lock:
        limit, PIL.Image.MAX_IMAGE_PIXELS = PIL.Image.MAX_IMAGE_PIXELS, None
        try:
            with PIL.Image.open(
                path, formats=list(dict.fromkeys(_get_supported_formats().values()))
            ) as image:
                image.draft(None, (min_side, min_side))
                require_memory(12 * image.width * image.height, str(path))
                oriented = ImageOps.exif_transpose(image)
        finally:
            PIL.Image.MAX_IMAGE_PIXELS = limit
    if not oriented.mode.startswith(("I", "F")):
        return oriented
    pixels = np.asarray(oriented)
    if oriented.mode == "I" and getattr(image, "tag_v2", {}).get(TIFF_SAMPLE_FORMAT_TAG, (1,)) == (
        1,
    ):
        pixels = pixels.view(np.uint32)
    # Pillow's conversion would clip 16-bit and 32-bit values instead of scaling them.
    white = 65535.0
    if oriented.mode == "F" or (oriented.mode == "I" and image.format == "TIFF"):
        white = file_white or _infer_white_level(float(pixels.max()), oriented.mode)
    scaled = PIL.Image.fromarray((pixels / (white / 255)).astype(np.float32))
    if oriented.mode in ("F", "I"):
        scaled.info[WHITE_KEY] = white
    return scaled


def _infer_white_level(peak: float, mode: str) -> float:
    """Infer the white level of a 32-bit image from `peak`. Floats may overshoot it."""
    white_levels = (1, 255, 65535) if mode == "F" else (255, 65535, 2**31 - 1, 2**32 - 1)
    overshoot = 1.5 if mode == "F" else 1
    return float(next((white for white in white_levels if peak <= overshoot * white), peak))


def _resize_image(image: Image, image_spec: ImageSpec) -> np.ndarray:
    import PIL.Image

    if image.has_transparency_data:
        image = PIL.Image.alpha_composite(
            PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA")
        )
    if image.mode != "F" or image_spec.channels > 1:  # Mode "F" keeps its precision.
        image = image.convert("L" if image_spec.channels == 1 else "RGB")
    size = image_spec.width, image_spec.height
    return np.asarray(image.resize(size, PIL.Image.Resampling.BILINEAR, reducing_gap=3))


def read_image_row(path: Path, image_spec: ImageSpec) -> np.ndarray:
    """Read an image as one row, in the layout and value range of `image_spec`."""
    from bpfast.io.images.handwriting import WORKING_SIDE, extract_character

    image = _open_image(
        path, 2 * DEFAULT_SIDE if image_spec.from_files else WORKING_SIDE, image_spec.file_white
    )
    if image_spec.from_files:
        return image_spec.to_row(_resize_image(image, image_spec))
    white_level = image_spec.white
    if image_spec.channels > 1:
        return image_spec.to_row(_resize_image(image, image_spec) / 255 * white_level)
    if image.size == (image_spec.width, image_spec.height):  # The image is already preprocessed.
        ink: np.ndarray | None = _resize_image(image, image_spec) / 255
        assert ink is not None
        ink = 1 - ink if np.median(ink[[0, -1]]) > 0.5 else ink
        ink = ink if np.ptp(ink) > 0.1 else None
    else:
        ink = extract_character(image, image_spec)
    if ink is None:
        raise BlankImageError(f"{path} looks like a blank page: no writing was found in it")
    ink_level = white_level if image_spec.blank < white_level / 2 else 0.0
    return image_spec.to_row(image_spec.blank + ink * (ink_level - image_spec.blank))


def read_images(
    source: str, paths: Sequence[Path], options: ReadOptions, label_by_directory: bool = False
) -> Dataset:
    """Read one example per file. Of several files, unreadable ones go in the diagnostics.

    With `label_by_directory`, each label is the name of the file's parent directory.
    """
    image_spec, feature_count = options.expected.image_spec, options.expected.feature_count
    if image_spec is None and feature_count is not None:
        raise InputError(f"{paths[0]} is an image, but the model was not trained on images")
    image_spec = image_spec or _infer_common_spec(paths)
    dtype = np.dtype(np.uint8 if image_spec.from_files else np.float64)
    require_memory(len(paths) * image_spec.size * dtype.itemsize, f"{len(paths):,} images")
    data = Dataset(np.zeros((len(paths), image_spec.size), dtype), None, source)
    names: list[str] = []
    with progress.show_progress("Reading images:") as status:
        for number, path in enumerate(paths, 1):
            try:
                example = read_image_row(path, image_spec)
                status.detail = f"{number} of {len(paths)}"
            except InputError as error:
                if len(paths) == 1:
                    raise
                reason = (
                    "blank" if isinstance(error, BlankImageError) else "not readable as an image"
                )
                data.diagnostics.add(f"Left out the file{{s}} {{all}}: {reason}.", [str(path)])
                continue
            data.X = data.X.astype(np.result_type(data.X, example), copy=False)
            data.X[len(names)] = example
            names.append(str(path))
    if not names:
        raise InputError(f"{source} holds no readable image. {data.notes[0][:200]}")
    data.X, data.picture, data.ids = data.X[: len(names)], image_spec, {"file": names.copy}
    if label_by_directory:
        _set_labels(data, [Path(name).parent.name for name in names])
    return data


def _set_labels(data: Dataset, labels: list[str]) -> None:
    is_integer = all(re.fullmatch(r"0|[1-9]\d{0,8}", label) for label in set(labels))
    data.y = np.array(labels).astype(int if is_integer else str)
    data.label_source = "the directory names"


def _infer_common_spec(paths: Sequence[Path]) -> ImageSpec:
    """Infer the size, channel count and white level from a sample of the files."""
    sizes, is_greyscale, white_levels = Counter[tuple[int, int]](), [], []
    for path in paths[:: max(1, len(paths) // 50)]:
        with suppress(InputError):
            image = _open_image(path, MAX_SIDE + 1)
            sizes[image.size] += 1
            if WHITE_KEY in image.info:
                white_levels.append(image.info[WHITE_KEY])
            is_greyscale.append(
                np.ptp(_resize_image(image, ImageSpec(8, 8, channels=3)), axis=2).max() <= 8
            )
    (width, height), count = (sizes.most_common(1) or [((0, 0), -1)])[0]
    if count < len(is_greyscale) / 2 or max(width, height) > MAX_SIDE:
        width = height = DEFAULT_SIDE
    return ImageSpec(
        height,
        width,
        channels=1 if all(is_greyscale) else 3,
        from_files=True,
        file_white=max(white_levels, default=None),
    )


def read_image_directory(directory: Path, options: ReadOptions) -> Dataset:
    """Read one subdirectory per class. Unlabelled images may be in `directory` itself."""
    splits = {
        p.name.lower(): p for p in directory.iterdir() if p.is_dir() and not is_hidden(Path(p.name))
    }
    if "train" in splits and splits.keys() <= {"train", "test", "val", "valid", "validation"}:
        split = (
            min(splits.keys() - {"train"}, default="train") if options.prefers_test_set else "train"
        )
        data = read_image_directory(splits.pop(split), options)
        data.diagnostics.add("Left out the split{s} {all}.", map(str, splits.values()), len(splits))
        return data
    all_paths = sorted(
        Path(parent, name)
        for parent, _, names in os.walk(directory, followlinks=True)
        for name in names
    )
    all_paths = [path for path in all_paths if not is_hidden(path.relative_to(directory))]
    nested_paths = [path for path in all_paths if path.parent != directory]
    if options.requires_targets and (nested_paths or options.expected.feature_count is None):
        paths = nested_paths
    else:
        paths = all_paths
    if not any(map(is_image_file, paths)):
        raise InputError(
            f"{directory} is a directory, but has no subdirectory of images for each class. "
            "Name a file in it, or several with a quoted pattern"
        )
    data = read_images(str(directory), paths, options)
    if paths == nested_paths:
        _set_labels(
            data, [Path(name).relative_to(directory).parts[0] for name in data.ids["file"]()]
        )
        top_level_paths = [str(path) for path in all_paths if path.parent == directory]
        data.diagnostics.add(
            "Left out the file{s} {all}: not in a class subdirectory.",
            top_level_paths,
            len(top_level_paths),
        )
    return data
