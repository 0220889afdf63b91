import struct
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps
from support.image_files import IMAGE_WRITERS, save_image_file, to_vips
from support.images import SIZE, TOP, add_alpha, draw_label, get_max_abs_error, make_box_mask

from critic_core import images
from critic_core.errors import CriticError
from critic_core.imaging.conversion import to_gray, to_pil
from critic_core.imaging.geometry import Size
from critic_core.imaging.resampling import resize_image

DEFECTIVE, CORRECT, MASK = draw_label("LEMQN"), draw_label(), make_box_mask(SIZE, TOP)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", IMAGE_WRITERS)
def test_edit_keeps_depth_color_space_and_unchanged_samples(name):
    tolerance = IMAGE_WRITERS[name][1]
    original = images.read(save_image_file(DEFECTIVE, Path(name)))
    assert get_max_abs_error(original.pixels, DEFECTIVE) <= tolerance

    output = f"out{images.get_lossless_suffix(Path(name))}"
    original.write(output, CORRECT, MASK)
    written = images.read(output)
    assert written.samples.dtype == original.samples.dtype
    assert written.raster.color_space == original.raster.color_space
    np.testing.assert_array_equal(written.samples[MASK == 0], original.samples[MASK == 0])
    assert get_max_abs_error(written.pixels, CORRECT, TOP) <= 1.5 * tolerance + 1e-6
    with Image.open(output) as pil_image:
        assert ImageOps.exif_transpose(pil_image).size == SIZE
        assert pil_image.getexif().get(0x0112, 1) == 1


@pytest.mark.parametrize("name", ["plain.png", "16-bit p3.tif", "cmyk.jpg"])
def test_enlarged_edit_keeps_depth_and_color_space(name):
    original = images.read(save_image_file(DEFECTIVE, Path(name)))
    enlarged = resize_image(CORRECT, SIZE.scale(2))
    original.write("out.tif", enlarged, resize_image(MASK, SIZE.scale(2)))
    written = images.read("out.tif")
    assert (written.samples.dtype, written.raster.color_space) == (original.samples.dtype, original.raster.color_space)
    assert get_max_abs_error(written.pixels, enlarged) < 0.02


@pytest.mark.parametrize("mode", ["L", "LA", "I;16"])
def test_gray_stays_gray(mode):
    values = to_gray(DEFECTIVE)
    saved = Image.fromarray((values * 65535).astype(np.uint16)) if mode == "I;16" else to_pil(values).convert(mode)
    saved.save("gray.png")
    images.read("gray.png").write("out.png", CORRECT, MASK)
    assert Image.open("out.png").mode == mode
    assert get_max_abs_error(images.read("out.png").pixels[..., 0], to_gray(CORRECT)) < 1 / 255


def test_gray_profile_is_applied_and_kept():
    gamma_curve = b"curv" + bytes(4) + struct.pack(">IH", 1, round(1.8 * 256)) + bytes(2)
    white_point = struct.pack(">3i", 63190, 65536, 54061)
    header = struct.pack(">I4sI4s4s4s12x4s28x", 192, b"", 0x02100000, b"mntr", b"GRAY", b"XYZ ", b"acsp") + white_point
    tag_table = struct.pack(">I4sII4sII", 2, b"wtpt", 156, 20, b"kTRC", 176, 14)
    profile = header.ljust(128, b"\0") + tag_table + b"XYZ " + bytes(4) + white_point + gamma_curve
    to_pil(to_gray(DEFECTIVE)).save("gray.png", icc_profile=profile)
    original = images.read("gray.png")
    assert original.pixels[0, 0, 0] > to_gray(CORRECT)[0, 0] + 0.01
    original.write("out.png", CORRECT, MASK)
    written = images.read("out.png")
    assert written.raster.color_space.profile == profile
    assert get_max_abs_error(written.pixels[..., 0], to_gray(CORRECT), TOP) < 0.05


def test_profile_of_another_color_space_is_ignored():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    to_pil(DEFECTIVE).convert("L").save("gray.jpg", icc_profile=profile, quality=100)
    assert get_max_abs_error(images.read("gray.jpg").pixels[..., 0], to_gray(DEFECTIVE)) < 0.02


@pytest.mark.parametrize("suffix", [".png", ".webp", ".tif"])
def test_alpha_and_hidden_colors_are_kept(suffix):
    original = to_pil(add_alpha(DEFECTIVE, np.linspace(-0.2, 1, SIZE.width).clip(0)))
    original.save("in.png")
    images.read("in.png").write(f"out{suffix}", CORRECT, MASK)
    np.testing.assert_array_equal(Image.open(f"out{suffix}"), np.dstack([to_pil(CORRECT), original.getchannel("A")]))


def test_color_outside_srgb_survives_edit():
    profile = to_vips(CORRECT).icc_transform("p3", input_profile="srgb", depth=8).get("icc-profile-data")
    Image.new("RGB", SIZE, (0, 255, 0)).save("green.png", icc_profile=profile)
    original = images.read("green.png")
    original.write("out.png", original.pixels, MASK)
    assert original.raster.color_space.profile == profile
    np.testing.assert_array_equal(images.read("out.png").samples, original.samples)


def test_unchanged_jpeg_is_copied():
    to_pil(CORRECT).save("in.jpg")
    original = images.read("in.jpg")
    original.write("out.jpg", original.pixels, MASK * 0)
    assert Path("out.jpg").read_bytes() == Path("in.jpg").read_bytes()


def test_pdf_reference_has_one_view_for_each_page():
    to_pil(CORRECT).save("artwork.pdf", save_all=True, append_images=[to_pil(DEFECTIVE)], quality=100)
    views = images.read_views("artwork.pdf")
    assert [max(Size.from_image(view.pixels)) for view in views] == [3000, 3000]
    for view, expected in zip(views, (CORRECT, DEFECTIVE), strict=True):
        assert np.abs(resize_image(view.pixels, SIZE) - expected)[TOP.slices].mean() < 0.02
    with pytest.raises(CriticError, match="only as a reference"):
        images.read("artwork.pdf")


@pytest.mark.parametrize(
    ("name", "output", "message"),
    [
        ("16-bit.png", "out.jpg", "16-bit depth"),
        ("cmyk.jpg", "out.png", r"CMYK.*\.tif"),
        ("plain.png", "a.xy", "suffix"),
    ],
)
def test_lossy_output_format_is_rejected(tmp_path, name, output, message):
    with pytest.raises(CriticError, match=message):
        images.read(save_image_file(CORRECT, Path(name))).write(output, CORRECT, MASK)
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize("suffix", ["tif", "webp", "gif", "png"])
def test_output_of_multi_frame_file_is_rejected(suffix):
    to_pil(DEFECTIVE).save(f"in.{suffix}", save_all=True, append_images=[to_pil(CORRECT)])
    with pytest.raises(CriticError, match="2 frames"):
        images.read(f"in.{suffix}").write("out.png", CORRECT, MASK)


@pytest.mark.parametrize("name", ["plain.png", "rotated.jpg", "rotated.HEIC", "plain.bmp", "lossless.webp", "a.pdf"])
@pytest.mark.parametrize("kept_fraction", [0, 0.5])
def test_truncated_file_is_named(name, kept_fraction):
    path = Path(name)
    to_pil(CORRECT).save(path) if name == "a.pdf" else save_image_file(CORRECT, path)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept_fraction)])
    with pytest.raises(CriticError, match=f"Cannot read {name}: .{{5}}"):
        images.read_views(path)


def test_oversized_image_is_rejected_from_header():
    content = bytearray(save_image_file(CORRECT, Path("plain.png")).read_bytes())
    content[16:24] = struct.pack(">II", 30_000, 30_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    with open("oversized.png", "wb") as file:
        file.write(content)
        file.truncate(300_000_000)
    tracemalloc.start()
    try:
        with pytest.raises(CriticError, match=r"30000x30000.*megapixels"):
            images.read("oversized.png")
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()
