"""Thumbnails of the observations that are images."""

import base64
from io import BytesIO

import numpy as np
from matplotlib.image import imsave

from rldiag.evidence.arrays import Array, Parts

MIN_SIDE = 8
MAX_FRAMES = 4


def thumbnails(**observations: Parts) -> list[tuple[str, str]]:
    """A caption and a base64 PNG for each part, of each observation, that is an image."""
    return [
        (f"{name.replace('_', ' ')} {key}".strip(), _png(part))
        for name, parts in observations.items()
        for key, part in parts.items()
        if part.ndim in (2, 3) and sorted(part.shape)[-2] >= MIN_SIDE
    ]


def _png(image: Array) -> str:
    frames = np.moveaxis(np.atleast_3d(image), int(np.argmin(np.atleast_3d(image).shape)), 0)  # (C, H, W)
    is_colour = len(frames) == 3 and image.dtype == np.uint8
    pixels = np.moveaxis(frames, 0, -1) if is_colour else np.hstack(list(frames[-MAX_FRAMES:]))
    png, (darkest, lightest) = BytesIO(), ((0, 255) if image.dtype == np.uint8 else (None, None))
    imsave(png, np.ascontiguousarray(pixels), darkest, lightest, cmap="gray", format="png")
    return base64.b64encode(png.getvalue()).decode()
