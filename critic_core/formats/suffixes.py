"""The file name suffixes of the supported formats."""

OUTPUT_FORMATS = {".png": "PNG", ".tif": "TIFF", ".tiff": "TIFF", ".webp": "WEBP", ".jpg": "JPEG", ".jpeg": "JPEG"}
IMAGE_SUFFIXES = frozenset({*OUTPUT_FORMATS, ".jpe", ".jfif", ".avif", ".gif", ".bmp", ".heic", ".heif", ".hif"})
REFERENCE_SUFFIXES = IMAGE_SUFFIXES | {".pdf"}
