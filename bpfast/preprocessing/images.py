"""Detection and description of feature rows that are unrolled images."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from bpfast.arrays.samples import SampleView
from bpfast.errors import InputError

SAMPLE_ROWS = 256
MAX_SAMPLE_ITEMS = 2**22
MIN_SIDE, MAX_SIDE = 8, 512
MIN_ROWS_FOR_STATISTICS = 21  # Fewer rows give no reliable mean image.


class ImageSpec(NamedTuple):
    """An image's shape, its order (row by row "C", or column by column "F") and its value range."""

    height: int
    width: int
    order: Literal["C", "F"] = "C"
    channels: int = 1
    blank: float = 0.0  # The value of the background.
    white: float = 1.0  # The top of the pixels' range.
    extent: float = 20 / 28  # The fraction of the frame that the subject spans.
    from_files: bool = False  # Whether the examples were image files, which were only resized.
    file_white: float | None = None  # The value in 32-bit image files that was scaled to 255.

    @property
    def shape(self) -> tuple[int, int]:
        return self.height, self.width

    @property
    def size(self) -> int:
        return self.height * self.width * self.channels

    def fit_appearance(self, sample: np.ndarray) -> ImageSpec:
        """Return a copy with `blank`, `white` and `extent` measured on the rows `sample`."""
        images = self.to_images(sample.astype(np.float64)).mean(axis=3)
        blank = float(np.median([images[:, 0, 0], images[:, -1, -1]]))
        is_ink = abs(images - blank) > abs(images - blank).max() / 4
        extents = np.maximum(is_ink.any(axis=1).mean(axis=1), is_ink.any(axis=2).mean(axis=1))
        white = max(float(sample.max()), -float(sample.min())) or 1
        if 127 < white <= 255:
            white = 255
        elif 0.5 <= white <= 1.5:
            white = 1
        return self._replace(blank=blank, white=white, extent=float(np.median(extents)))

    def to_images(self, rows: np.ndarray) -> np.ndarray:
        """Reshape feature rows to (image, row, column, channel)."""
        if self.order == "C":
            return rows.reshape(-1, self.height, self.width, self.channels)
        return rows.reshape(-1, self.channels, self.width, self.height).transpose(0, 3, 2, 1)

    def to_row(self, image: np.ndarray) -> np.ndarray:
        return image.reshape(self.height, self.width, self.channels).ravel(order=self.order)


COURSE_IMAGE_SPEC = ImageSpec(20, 20, "F")


def sample_dense_rows(samples: SampleView) -> np.ndarray:
    """Return a few hundred evenly spaced rows, untransformed."""
    count = min(SAMPLE_ROWS, samples.row_count, 1 + MAX_SAMPLE_ITEMS // samples.X.shape[1])
    indices = np.linspace(0, samples.row_count - 1, count).astype(np.int64)
    return samples.select_rows(indices).to_dense()


def infer_image_spec(
    width: int, given_spec: ImageSpec | None, get_sample: Callable[[], np.ndarray]
) -> ImageSpec | None:
    """Return the spec of rows of `width` features, or None if they are not images."""
    if given_spec is None and not is_square_image_size(width):
        return None
    if given_spec is not None and given_spec.size != width:
        raise InputError(f"the image has {given_spec.size} pixels, but each example has {width}")
    sample = get_sample()
    spec = given_spec or detect_image_spec(sample)
    return spec and spec.fit_appearance(sample)


def is_square_image_size(width: int) -> bool:
    return math.isqrt(width) ** 2 == width and MIN_SIDE**2 <= width <= MAX_SIDE**2


def detect_image_spec(sample: np.ndarray) -> ImageSpec | None:
    """Detect square greyscale images, whose pixels correlate with their neighbours on both axes."""
    if not is_square_image_size(sample.shape[1]):
        return None
    side, has_many_rows = math.isqrt(sample.shape[1]), len(sample) >= MIN_ROWS_FOR_STATISTICS
    images = sample.reshape(-1, side, side).astype(np.float64)
    low, high = images.min(), images.max()
    max_value = 65535 if (images == images.round()).all() else 255
    if not (0 <= low <= high <= max_value or -1.5 <= low <= high <= 1.5):
        return None
    if has_many_rows and np.median(abs(images).max(axis=0)) < high / 20:
        return None  # A few features have units of their own.
    centered = images - images.mean(axis=0) if has_many_rows else images

    def compute_distance(row_shift: int, column_shift: int) -> float:
        shifted = np.roll(centered, (row_shift, column_shift), axis=(1, 2))
        return float(np.square(centered - shifted).mean())

    half = side // 2
    far = np.median([compute_distance(half, half), compute_distance(side // 3, half)])
    # A spectrum that is cut into rows differs less along half a row than between two rows.
    far = min(far, compute_distance(0, half), compute_distance(half, 0))
    if not max(compute_distance(1, 0), compute_distance(0, 1)) < 0.8 * far:
        return None
    return ImageSpec(side, side, _infer_order(images))


def _infer_order(images: np.ndarray) -> Literal["C", "F"]:
    """Typical subjects (characters, clothes, faces) are taller than wide when upright."""
    activity = images.std(axis=0) if len(images) > 1 else abs(images[0] - np.median(images))
    squared_offsets = np.linspace(-1, 1, len(activity)) ** 2
    height, width = (float((activity.sum(axis) * squared_offsets).sum()) for axis in (1, 0))
    return "F" if width > 1.05 * height else "C"


def augment_with_translations(samples: SampleView, spec: ImageSpec) -> SampleView:
    """Return materialised `samples`, each followed by its four translations by one pixel."""
    indices = np.pad(spec.to_images(np.arange(spec.size))[0], ((1, 1), (1, 1), (0, 0)), "edge")
    corners = (1, 1), (0, 1), (2, 1), (1, 0), (1, 2)
    crops = [indices[top : top + spec.height, left : left + spec.width] for top, left in corners]
    X = np.take(samples.X, np.concatenate([spec.to_row(crop) for crop in crops]), axis=1)
    y = None if samples.y is None else samples.y.repeat(len(corners), axis=0)
    weights = None if samples.weights is None else samples.weights.repeat(len(corners))
    return SampleView(X.reshape(-1, spec.size), samples.dtype, y, weights)
