"""OpenCV, imported on first use, so that ComfyUI still registers the nodes if it is missing.

Its four distributions overwrite each other, so users keep the one that they have. Use only calls that OpenCV 4 and 5
both provide.
"""

from typing import TYPE_CHECKING, Any

from ..errors import ModelError


class _LazyOpenCv:
    def __getattr__(self, name: str) -> Any:
        try:
            import cv2
        except ImportError as error:
            raise ModelError(
                f"OpenCV cannot be imported ({error}). Run `pip install opencv-python-headless` in this environment."
            ) from error
        return getattr(cv2, name)


if TYPE_CHECKING:
    import cv2
else:
    cv2 = _LazyOpenCv()

__all__ = ["cv2"]
