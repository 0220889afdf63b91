import io
import json
from pathlib import Path

import numpy as np
import pytest
import pyvips
from PIL import Image, IptcImagePlugin
from PIL.PngImagePlugin import PngInfo
from support.images import SIZE, TOP, draw_label, make_box_mask

from critic_core import images
from critic_core.formats.provenance import add_provenance, is_output_of
from critic_core.imaging.conversion import to_pil

DEFECTIVE, CORRECT, MASK = to_pil(draw_label("LEMQN")), draw_label(), make_box_mask(SIZE, TOP)
SUFFIXES = [".png", ".jpg", ".webp", ".tif"]
XMP = b'<x:xmpmeta xmlns:x="adobe:ns:meta/">trainedAlgorithmicMedia</x:xmpmeta>'
COPYRIGHT_TAG = 0x8298


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_edit(input_path, output_path):
    images.read(input_path).write(output_path, CORRECT, MASK)
    return Path(output_path).read_bytes()


@pytest.mark.parametrize("open_image", [images.read, lambda path: images.from_pil_image(Image.open(path))])
def test_png_keeps_workflow_readable_by_comfyui(open_image):
    texts = {"workflow": json.dumps({"nodes": ["x" * 5000]}), "prompt": "{}", "parameters": "猫 café"}
    png_info = PngInfo()
    for keyword, text in texts.items():
        png_info.add_text(keyword, text)
    DEFECTIVE.save("in.png", pnginfo=png_info)
    open_image("in.png").write("out.png", CORRECT, MASK)
    # ComfyUI's front end does not read zTXt chunks.
    assert b"tEXtworkflow" in Path("out.png").read_bytes()
    assert Image.open("out.png").text == texts


def test_png_keeps_color_chunks():
    chunks = {b"gAMA": (100_000).to_bytes(4), b"cICP": bytes([12, 13, 0, 1])}
    png_info = PngInfo()
    for chunk_type, data in chunks.items():
        png_info.add(chunk_type, data)
    DEFECTIVE.save("in.png", pnginfo=png_info)
    content = write_edit("in.png", "out.png")
    assert [content.count(chunk_type + data) for chunk_type, data in chunks.items()] == [1, 1]


@pytest.mark.parametrize("output_suffix", SUFFIXES)
@pytest.mark.parametrize("input_suffix", SUFFIXES)
def test_copyright_and_xmp_survive_conversion(input_suffix, output_suffix):
    exif = Image.Exif()
    exif[COPYRIGHT_TAG] = "© Example".encode()
    png_info = PngInfo()
    png_info.add_itxt("XML:com.adobe.xmp", XMP.decode())
    options = {"tiffinfo": {**exif, 700: XMP}} if input_suffix == ".tif" else {"exif": exif.tobytes(), "xmp": XMP}
    DEFECTIVE.save(f"in{input_suffix}", pnginfo=png_info, **options)
    write_edit(f"in{input_suffix}", f"out{output_suffix}")
    with Image.open(f"out{output_suffix}") as written:
        assert written.getexif()[COPYRIGHT_TAG].encode("latin-1").decode() == "© Example"
        assert written.info["xmp"] == XMP


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif"])
def test_resolution_is_kept(suffix):
    DEFECTIVE.save("in.jpg", dpi=(300, 300))
    write_edit("in.jpg", f"out{suffix}")
    assert tuple(map(float, Image.open(f"out{suffix}").info["dpi"])) == pytest.approx((300, 300), abs=0.1)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_exif_thumbnail_is_removed(suffix):
    DEFECTIVE.resize((80, 60)).save(thumbnail := io.BytesIO(), "JPEG")
    image = pyvips.Image.new_from_array(np.asarray(DEFECTIVE)).copy()
    image.set_type(pyvips.GValue.blob_type, "jpeg-thumbnail-data", thumbnail.getvalue())
    image.jpegsave("in.jpg")
    assert thumbnail.getvalue() in Path("in.jpg").read_bytes()
    assert thumbnail.getvalue()[-200:] not in write_edit("in.jpg", f"out{suffix}")


@pytest.mark.parametrize("is_compressed", [False, True])
def test_exif_in_png_text_chunk_is_applied_and_cleaned(is_compressed):
    exif, png_info = Image.Exif(), PngInfo()
    exif[0x0112], exif[COPYRIGHT_TAG] = 3, "Example"
    data = exif.tobytes()
    png_info.add_text("Raw profile type exif", f"\nexif\n{len(data):8}\n{data.hex()}\n", zip=is_compressed)
    DEFECTIVE.rotate(180).save("in.png", pnginfo=png_info)
    assert b"Raw profile" not in write_edit("in.png", "out.png")
    np.testing.assert_array_equal(Image.open("out.png"), to_pil(CORRECT))
    assert dict(Image.open("out.png").getexif()) == {0x0112: 1, COPYRIGHT_TAG: "Example"}


def test_jpeg_comment_is_kept():
    DEFECTIVE.save("in.jpg", comment="© Example")
    write_edit("in.jpg", "out.jpg")
    write_edit("in.jpg", "out.png")
    assert Image.open("out.jpg").info["comment"].decode() == Image.open("out.png").text["Comment"] == "© Example"


def test_photoshop_thumbnail_is_removed_and_iptc_is_kept():
    def encode_resource(key, data):
        return b"8BIM" + key.to_bytes(2) + bytes(2) + len(data).to_bytes(4) + data

    payload = b"Photoshop 3.0\0" + encode_resource(1028, b"\x1c\x02\x74\x00\x07Example")
    payload += encode_resource(1036, b"old thumbnail.")
    DEFECTIVE.save("in.jpg", extra=b"\xff\xed" + (len(payload) + 2).to_bytes(2) + payload)
    assert b"old thumbnail" not in write_edit("in.jpg", "out.jpg")
    assert IptcImagePlugin.getiptcinfo(Image.open("out.jpg")) == {(2, 116): b"Example"}


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_provenance_marker_identifies_unedited_output(suffix):
    DEFECTIVE.save(source := Path("in.png"))
    content = write_edit(source, path := Path(f"out{suffix}"))
    assert not is_output_of(path, source)
    path.write_bytes(add_provenance(content, path, source))
    assert is_output_of(path, source)
    assert not is_output_of(path, Path("other/in.png"))
    np.testing.assert_array_equal(Image.open(path), Image.open(io.BytesIO(content)))
    np.testing.assert_array_equal(images.read(path).samples, Image.open(path))
    path.write_bytes(path.read_bytes().replace(content[200:208], bytes(range(8)), 1))
    assert not is_output_of(path, source)
