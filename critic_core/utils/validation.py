"""Checks of input against the documented limits."""

from .. import defaults
from ..errors import CriticError
from ..imaging.geometry import Size


def check_size(size: Size, name: str) -> None:
    if min(size) < defaults.MIN_SIDE:
        raise CriticError(
            f"{name} is {size.width}x{size.height}, and each side must be at least {defaults.MIN_SIDE} pixels."
        )
    if size.width * size.height > defaults.MAX_PIXELS:
        raise CriticError(
            f"{name} is {size.width}x{size.height}, over the limit of {defaults.MAX_PIXELS // 10**6} megapixels. "
            "Crop it to the product, or scale it down."
        )


def check_region_count(count: int) -> None:
    if count > defaults.MAX_REGIONS:
        raise CriticError(
            f"{count} regions are marked, over the limit of {defaults.MAX_REGIONS} in one image. "
            "Mark fewer, larger areas."
        )


def check_view_count(count: int) -> None:
    if not 1 <= count <= defaults.MAX_VIEWS:
        raise CriticError(f"Expected 1 to {defaults.MAX_VIEWS} reference views, got {count}.")


def check_range(name: str, value: float, minimum: float, maximum: float) -> None:
    if not minimum <= value <= maximum:
        raise CriticError(f"{name} must be between {minimum} and {maximum}, got {value}.")
