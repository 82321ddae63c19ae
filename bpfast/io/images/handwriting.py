"""Normalisation of a photo or a drawing of one character to the style of MNIST."""

from __future__ import annotations

import numpy as np
from PIL import Image
from scipy import ndimage

from bpfast.preprocessing.images import ImageSpec

WORKING_SIDE = 384
MIN_INK_CONTRAST = 0.1  # A fraction of the background brightness.
STROKE_WIDTH = 0.14  # MNIST's stroke width, as a fraction of the character size.
RULED_LINE_FACTOR = 1.3  # Ruled lines are uneven, so subtract more than their typical intensity.
SUPERSAMPLED_SIDE = 112  # The resolution at which the character is centred.


def extract_character(image: Image.Image, image_spec: ImageSpec) -> np.ndarray | None:
    """Return ink intensities from 0 to 1 in the layout of `image_spec`, or None if blank."""
    ink = _remove_ruled_lines(_compute_ink_contrast(image))
    strokes = _segment_character(ink)
    return (
        None if strokes is None else _centre_character(_normalize_stroke_width(strokes), image_spec)
    )


def _compute_ink_contrast(image: Image.Image) -> np.ndarray:
    """Return each pixel's contrast with the local background, corrected for illumination."""
    scale = WORKING_SIDE / max(image.size)
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    pixels = np.asarray(image.convert("RGBA").resize(size, Image.Resampling.BILINEAR)) / 255
    colours, opacity = pixels[..., :3], pixels[..., 3]
    if (opacity < 0.5).mean() > 0.5:  # A drawing on a transparent background.
        return opacity
    colours = np.where(
        opacity[..., None] < 0.5, np.median(colours[opacity >= 0.5], axis=0), colours
    )
    colours = ndimage.gaussian_filter(colours, (0.8, 0.8, 0))

    # A morphological closing removes dark strokes narrower than its window, but keeps shadow edges.
    intensities = colours if _is_dark_on_light(colours.mean(axis=2)) else 1 - colours
    window = WORKING_SIDE // 4
    padded = np.pad(intensities, ((window, window), (window, window), (0, 0)), mode="edge")
    background = ndimage.grey_closing(padded, (window, window, 1))[window:-window, window:-window]
    contrast = (background - intensities) / (background + 0.15)
    ink = np.sqrt(np.square(contrast).mean(axis=2))
    return np.maximum(ink - np.median(ink), 0)


def _is_dark_on_light(grey: np.ndarray) -> bool:
    """Compare the dark and light deviations from the local median, which is the background."""
    coarse = ndimage.median_filter(grey[::12, ::12], 17, mode="reflect")
    background = _resize_array(coarse, *grey.shape)
    dark, light = (np.maximum(deviation, 0) for deviation in (background - grey, grey - background))
    # An opening keeps only wide regions, such as shadows. Subtract them.
    thin = [
        deviation - ndimage.grey_opening(deviation, WORKING_SIDE // 4)
        for deviation in (dark, light)
    ]
    thin = [deviation[tuple(slice(n // 10, n - n // 10) for n in grey.shape)] for deviation in thin]
    # Prefer dark ink if the page is bright.
    return bool((thin[0] ** 3).sum() * (3 if np.median(grey) > 0.3 else 1) >= (thin[1] ** 3).sum())


def _remove_ruled_lines(ink: np.ndarray) -> np.ndarray:
    """Subtract the nearly horizontal or vertical lines that cross the whole image."""
    ruled_lines = np.maximum(_detect_ruled_lines(ink), _detect_ruled_lines(ink.T).T)
    return np.maximum(ink - RULED_LINE_FACTOR * ruled_lines, 0)


def _detect_ruled_lines(ink: np.ndarray) -> np.ndarray:
    """Return the intensity of the nearly horizontal ruled lines at each pixel."""
    height, width = ink.shape
    dilated, columns = ndimage.maximum_filter1d(ink, 3, axis=0), np.arange(width)
    ruled_lines, margin = np.zeros_like(ink), width // 12 + 1
    for rise in range(-width // 6, width // 6 + 1, 2):
        offsets = np.round(rise * (columns / width - 0.5)).astype(int)
        rows = np.arange(-margin, height + margin)[:, None] + offsets
        inside = (rows >= 0) & (rows < height)
        profiles = np.where(inside, dilated[rows.clip(0, height - 1), columns], np.inf)[:, ::4]
        profiles, lengths = np.sort(profiles, axis=1), inside[:, ::4].sum(axis=1)
        low, typical = (
            profiles[np.arange(len(profiles)), lengths * tenths // 10] for tenths in (1, 6)
        )
        is_line = (low > np.maximum(0.02, typical / 3)) & (lengths > 0)
        # Then also accept lines that exit the top or bottom.
        if (is_line & inside.all(axis=1)).any():
            mask = inside & is_line[:, None]
            indices = rows[mask], np.nonzero(mask)[1]
            ruled_lines[indices] = np.maximum(
                ruled_lines[indices], np.broadcast_to(typical[:, None], mask.shape)[mask]
            )
    labels, count = ndimage.label(ruled_lines[:, width // 2] > 0)
    if count < 3:  # One or two lines may be strokes of the character.
        return 0 * ruled_lines
    line_intensities = ndimage.maximum(ruled_lines[:, width // 2], labels, np.arange(1, count + 1))
    return np.minimum(
        ruled_lines, 1.5 * np.median(line_intensities)
    )  # A darker line may be a stroke.


def _segment_character(ink: np.ndarray) -> np.ndarray | None:
    """Return the cropped mask of the dominant central component and its neighbours, if any."""
    inner = ink[tuple(slice(n // 10, n - n // 10) for n in ink.shape)]
    peak = np.quantile(inner, 0.999)
    if peak < max(MIN_INK_CONTRAST, 4 * np.quantile(ink, 0.6)):
        return None
    components, count = ndimage.label(ink > 0.35 * peak, np.ones((3, 3)))
    component_ids, boxes = np.arange(1, count + 1), ndimage.find_objects(components)
    masses = ndimage.sum_labels(np.square(ink) * (ink > 0.5 * peak), components, component_ids)
    border = np.ones(ink.shape, bool)
    border[2:-2, 2:-2] = False
    border_counts = ndimage.sum_labels(border, components, component_ids)
    centres = np.array([[(s.start + s.stop) / 2 for s in box] for box in boxes]) / ink.shape
    scores = masses * np.exp(-6 * np.square(centres - 0.5).sum(axis=1)) / (1 + border_counts / 30)
    selected = components == component_ids[scores.argmax()]

    eligible = (masses > masses[scores.argmax()] / 40) & (border_counts == 0)
    for _ in range(6):  # Merge nearby components: pen lifts and line removal disconnect strokes.
        max_distance = 0.15 * max(_crop_mask(selected).shape) + 12
        neighbours = np.unique(
            components[(ndimage.distance_transform_edt(~selected) < max_distance) & ~selected]
        )
        neighbours = neighbours[np.append(False, eligible)[neighbours]]
        if len(neighbours) == 0:
            break
        selected |= np.isin(components, neighbours)
    strokes = _crop_mask(selected)
    return strokes if max(strokes.shape) >= WORKING_SIDE / 25 else None


def _crop_mask(mask: np.ndarray) -> np.ndarray:
    return mask[ndimage.find_objects(mask.astype(np.uint8))[0]]


def _resize_array(values: np.ndarray, height: float, width: float) -> np.ndarray:
    size = max(1, round(width)), max(1, round(height))
    return np.asarray(Image.fromarray(values.astype(np.float32)).resize(size, Image.Resampling.BOX))


def _normalize_stroke_width(strokes: np.ndarray) -> np.ndarray:
    """Dilate `strokes` to MNIST's stroke width, which is much greater than a ballpoint's."""
    size = max(strokes.shape)
    mask = np.pad(strokes, size // 4 + 1)
    perimeter = np.count_nonzero(mask[1:] != mask[:-1]) + np.count_nonzero(
        mask[:, 1:] != mask[:, :-1]
    )
    width = 2 * mask.sum() / (perimeter * np.pi / 4)
    radius = (STROKE_WIDTH * size - width) / (1 - STROKE_WIDTH) / 2
    return _crop_mask(ndimage.distance_transform_edt(~mask) <= max(radius, 0))


def _centre_character(strokes: np.ndarray, image_spec: ImageSpec) -> np.ndarray:
    """Scale `strokes` to `image_spec.extent`, and centre them by their centre of mass."""
    zoom = max(1, SUPERSAMPLED_SIDE // max(image_spec.height, image_spec.width))
    frame = np.array([image_spec.height, image_spec.width]) * zoom
    scaled = _resize_array(
        strokes, *(np.array(strokes.shape) * (image_spec.extent * frame / strokes.shape).min())
    )
    # MNIST's centre of mass is on pixel 14 of 0 to 27: half a pixel past the middle.
    corner = frame * (0.5 + 0.5 / 28) - 0.5 - ndimage.center_of_mass(scaled)
    top, left = np.clip(corner.round(), 0, frame - scaled.shape).astype(int)
    canvas = np.zeros(frame)
    canvas[top : top + scaled.shape[0], left : left + scaled.shape[1]] = scaled
    return _resize_array(canvas, image_spec.height, image_spec.width)
