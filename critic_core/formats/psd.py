"""A layered Photoshop document, in the depth and color space of the image."""

from __future__ import annotations

import io
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..imaging.geometry import Box
from ..imaging.types import BinaryMask
from .color import Samples
from .decoding import Raster


@dataclass(frozen=True, eq=False)
class MaskedLayer:
    """The part of the edited image that `mask`, of the size of `box`, selects."""

    name: str
    box: Box
    mask: BinaryMask


def encode_psd(original: Raster, edited: Raster, layers: Sequence[MaskedLayer]) -> bytes:
    """Return a document with `original` below `layers`. Its stored composite is `edited`."""
    from psd_tools import PSDImage
    from psd_tools.api.layers import PixelLayer
    from psd_tools.constants import Resource
    from psd_tools.psd.image_resources import ImageResource

    channel_count = original.color_space.channel_count
    mode = {1: "L", 3: "RGB", 4: "CMYK"}[channel_count] + "A" * original.has_alpha
    edited_samples = _to_stored_samples(edited)
    document = PSDImage.fromarray(edited_samples, mode)
    PixelLayer.fromarray(_to_stored_samples(original), document, "Original")
    for layer in layers:
        colors = edited_samples[layer.box.slices][..., :channel_count]
        pixel_layer = PixelLayer.fromarray(colors, document, layer.name, top=layer.box.y0, left=layer.box.x0)
        pixel_layer.create_mask_from_array(layer.mask.astype(np.float32))
        # A clipped layer takes the transparency of the original.
        pixel_layer.clipping = original.has_alpha
    resources = {Resource.ICC_PROFILE: original.color_space.profile, Resource.XMP_METADATA: original.metadata.xmp}
    for key, data in resources.items():
        if data:
            document.image_resources[key] = ImageResource(key=key, data=data)
    layer_info = document.low_level.layer_and_mask_information.layer_info
    if original.has_alpha and layer_info:
        # A negative count marks the composite's extra channel as transparency.
        layer_info.layer_count = -abs(layer_info.layer_count)
    buffer = io.BytesIO()
    # `document.save` would render the composite again.
    document.low_level.write(buffer)
    return buffer.getvalue()


def _to_stored_samples(raster: Raster) -> Samples:
    """Return the samples in Photoshop's convention, in which the maximum CMYK value is no ink."""
    if raster.color_space.channel_count != 4:
        return raster.samples
    return np.dstack([~raster.samples[..., :4], raster.samples[..., 4:]])
