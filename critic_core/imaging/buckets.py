"""The resolution buckets that Kontext was trained on."""

from .. import defaults
from .geometry import Size

# The side of one token in pixels: the VAE's downsampling factor of 8, packed 2x2.
TOKEN_PIXELS = 16

_SQUARE_SIDE = 1024
_PORTRAIT = [(672, 1568), (688, 1504), (720, 1456), (752, 1392), (800, 1328), (832, 1248), (880, 1184), (944, 1104)]
_TRAINING_SIZES = [
    *_PORTRAIT,
    (_SQUARE_SIDE, _SQUARE_SIDE),
    *((height, width) for width, height in reversed(_PORTRAIT)),
]


def get_buckets(resolution: int = defaults.RESOLUTION) -> tuple[Size, ...]:
    """Return the buckets from tallest to widest, in whole tokens, scaled so that the square's side is `resolution`."""

    def scale_side(side: int) -> int:
        return max(round(side * resolution / _SQUARE_SIDE / TOKEN_PIXELS), 1) * TOKEN_PIXELS

    return tuple(dict.fromkeys(Size(scale_side(width), scale_side(height)) for width, height in _TRAINING_SIZES))


def get_nearest_bucket(size: Size, resolution: int = defaults.RESOLUTION) -> Size:
    """Return the bucket whose aspect ratio is closest to that of `size`."""
    return min(get_buckets(resolution), key=size.aspect_distance)
