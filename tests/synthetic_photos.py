"""Synthetic phone photos of handwritten MNIST digits."""

from importlib.resources import files

import numpy as np
from PIL import Image
from scipy import ndimage

PHOTO_STYLES = ("plain", "shadow", "ruled", "grid", "chalk", "transparent", "exif_rotated")
EXIF_ORIENTATION_TAG = 0x0112
EXIF_ROTATE_90_CLOCKWISE = 6


def load_mnist_images():
    with np.load(files("bpfast.data") / "digits.npz") as archive:
        return archive["images"], archive["labels"]


def render_strokes(image, size, pen_width):
    """Return a `size` x `size` mask of a 28x28 digit's skeleton, dilated to `pen_width` pixels."""
    smoothed = ndimage.gaussian_filter(ndimage.zoom(image / 255, size / 28, order=3), size / 40)
    ridge_direction_count = np.zeros(smoothed.shape, int)
    for direction in (1, 0), (0, 1), (1, 1), (1, -1):
        before = np.roll(smoothed, direction, axis=(0, 1))
        after = np.roll(smoothed, np.negative(direction), axis=(0, 1))
        ridge_direction_count += (smoothed > before) & (smoothed >= after)
    skeleton = (ridge_direction_count >= 2) & (smoothed > 0.35)
    return ndimage.distance_transform_edt(~skeleton) <= pen_width / 2


def write_synthetic_photo(path, image, style, rng):
    """Write a photo of `image`, or of a blank page if it is None, and return its path."""
    height, width = 480, 400
    ink_alpha = np.zeros((height, width))
    if image is not None:
        size = rng.integers(200, 380)
        top = rng.integers(height - size)
        left = rng.integers(width - size)
        ink_alpha[top : top + size, left : left + size] = render_strokes(
            image, size, rng.uniform(3, 18)
        )
    ink_alpha = ndimage.gaussian_filter(ink_alpha, 0.7)[..., None]
    if style == "transparent":
        rgba = np.dstack([np.zeros((height, width, 3)), ink_alpha])
        path = path.with_suffix(".png")
        Image.fromarray((255 * rgba).astype(np.uint8)).save(path)
        return path

    rows, columns = np.mgrid[:height, :width]
    paper_colour = np.ones((height, width, 3)) * rng.uniform(0.75, 0.95, 3)
    pen_colour = rng.uniform(0, 0.3, 3) + np.array([0, 0, 0.2])
    line_slope = rng.uniform(-0.08, 0.08)
    if style in ("ruled", "grid"):
        paper_colour[(rows + line_slope * columns) % rng.integers(35, 80) < 2.5] *= [0.6, 0.7, 0.9]
    if style == "grid":
        paper_colour[(columns - line_slope * rows) % 50 < 2.5] *= [0.6, 0.7, 0.9]
    if style == "chalk":
        paper_colour = paper_colour * 0.2
        pen_colour = 1 - pen_colour / 2
    illumination = 1 - 0.3 * rng.random() * rows / height
    if style == "shadow":
        shadow_mask = columns + rng.uniform(-1, 1) * (rows - height / 2) > rng.uniform(100, 300)
        illumination = illumination * (
            1 - 0.5 * ndimage.gaussian_filter(shadow_mask * 1.0, rng.uniform(3, 25))
        )
    pixels = (paper_colour * (1 - ink_alpha) + pen_colour * ink_alpha) * illumination[..., None]
    pixels += rng.normal(0, 0.015, paper_colour.shape)
    photo = Image.fromarray((255 * pixels.clip(0, 1)).astype(np.uint8))
    exif = Image.Exif()
    if style == "exif_rotated":
        photo = photo.transpose(Image.Transpose.ROTATE_90)
        exif[EXIF_ORIENTATION_TAG] = EXIF_ROTATE_90_CLOCKWISE
    path = path.with_suffix(".jpg")
    photo.save(path, exif=exif)
    return path
