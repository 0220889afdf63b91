"""Writers of image files as cameras and editors save them."""

import numpy as np
import pillow_heif
import pyvips
from PIL import Image

from critic_core.imaging.conversion import to_pil


def to_vips(pixels):
    return pyvips.Image.new_from_array((pixels * 65535).round().astype(np.uint16), interpretation="rgb16")


def _create_oriented_writer(orientation, inverse_transpose):
    def save_oriented(pixels, path):
        exif = Image.Exif()
        exif[0x0112] = orientation
        to_pil(pixels).transpose(inverse_transpose).save(path, exif=exif, quality=100, subsampling=0)

    return save_oriented


def _create_profile_writer(profile, depth):
    def save_with_profile(pixels, path):
        to_vips(pixels).icc_transform(profile, input_profile="srgb", depth=depth).write_to_file(path)

    return save_with_profile


def _save_rotated_heic(pixels, path):
    exif = Image.Exif()
    exif[0x0112] = 6
    rotated = to_pil(pixels).transpose(Image.Transpose.ROTATE_90)
    pillow_heif.encode("RGB", rotated.size, rotated.tobytes(), path, exif=exif.tobytes(), quality=95, chroma=444)


# For each file name: the writer, and the maximum error of the decoded sRGB colors.
IMAGE_WRITERS = {
    "plain.png": (lambda pixels, path: to_pil(pixels).save(path), 0),
    "my 照片 [1], é.PNG": (lambda pixels, path: to_pil(pixels).save(path), 0),
    "rotated.jpg": (_create_oriented_writer(6, Image.Transpose.ROTATE_90), 0.02),
    "mirrored.png": (_create_oriented_writer(5, Image.Transpose.TRANSPOSE), 0),
    "rotated.tif": (lambda pixels, path: to_pil(pixels).rotate(180).save(path, tiffinfo={274: 3}), 0),
    "rotated.HEIC": (_save_rotated_heic, 0.03),
    "plain.bmp": (lambda pixels, path: to_pil(pixels).save(path), 0),
    "cmyk.jpg": (lambda pixels, path: to_pil(pixels).convert("CMYK").save(path, quality=100), 0.02),
    "cmyk profile.tif": (_create_profile_writer("cmyk", 8), 0.15),
    "palette.png": (lambda pixels, path: to_pil(pixels).quantize().save(path), 0.05),
    "16-bit.png": (lambda pixels, path: to_vips(pixels).write_to_file(path), 1e-6),
    "16-bit.tif": (lambda pixels, path: to_vips(pixels).write_to_file(path), 1e-6),
    "p3.png": (_create_profile_writer("p3", 8), 0.02),
    "16-bit p3.tif": (_create_profile_writer("p3", 16), 0.002),
    "lossless.webp": (lambda pixels, path: to_pil(pixels).save(path, lossless=True), 0),
    "misnamed.jpg": (lambda pixels, path: to_pil(pixels).save(path, "PNG"), 0),
}


def save_image_file(pixels, path):
    """Write `pixels` with the writer for the name of `path`."""
    IMAGE_WRITERS[path.name][0](pixels, path)
    return path
