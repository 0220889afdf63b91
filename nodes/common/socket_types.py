"""The pack's own socket types.

Findings, crops and patches are tuples with one entry for each image of the batch, and an entry may be empty. They are
not ComfyUI lists, because an empty list crashes the next node.
"""

from typing import NamedTuple

from comfy_api.latest import io

from ...critic_core.regions import AnyPatch, CropPair, Inspection

CATEGORY = "ImageCritic"


class ImageCrops(NamedTuple):
    inspection: Inspection
    pairs: tuple[CropPair, ...]


class Patches(tuple[tuple[AnyPatch, ...], ...]):
    """The class names the corrector, so that a report can name it even if it proposed no patch."""

    engine = "external"


class TransferPatches(Patches):
    engine = "transfer"


class KontextPatches(Patches):
    engine = "kontext"


Findings = tuple[Inspection, ...]
Crops = tuple[ImageCrops, ...]

FINDINGS = io.Custom("CRITIC_FINDINGS")
CROPS = io.Custom("CRITIC_CROPS")
PATCHES = io.Custom("CRITIC_PATCHES")
DETAIL_ENCODER = io.Custom("CRITIC_DETAIL_ENCODER")
ENCODED_CROPS = io.Custom("CRITIC_ENCODED_CROPS")
VLM = io.Custom("CRITIC_VLM")
DECISIONS = io.Custom("CRITIC_DECISIONS")
