"""Late import of pyvips, and translation of the image libraries' errors."""

from collections.abc import Generator
from contextlib import contextmanager
from typing import Any

from ..errors import CriticError


def import_pyvips() -> Any:
    """Return the pyvips module. The nodes get their images from ComfyUI, so they run without it."""
    import pyvips

    return pyvips


@contextmanager
def translate_image_errors(prefix: str) -> Generator[None]:
    """Raise the failures of the enclosed decoder or encoder as a `CriticError` that starts with `prefix`."""
    pyvips = import_pyvips()
    try:
        yield
    except CriticError:
        raise
    except pyvips.Error as error:
        lines = (line.split(": ")[-1] for line in (error.detail or error.message).splitlines())
        raise CriticError(f"{prefix}: {' '.join(dict.fromkeys(lines))}.") from None
    except UnicodeEncodeError:
        raise CriticError(f"{prefix}: the system locale cannot encode the file name. Set PYTHONUTF8=1.") from None
    # Pillow, libheif and PDFium report damaged data with these types.
    except (OSError, ValueError, EOFError, RuntimeError, SyntaxError) as error:
        detail = " ".join(str(getattr(error, "strerror", None) or error).split())
        raise CriticError(f"{prefix}: {detail.rstrip('.')}.") from None
