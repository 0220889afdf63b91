"""Records which patches PatchComposite blended into an IMAGE, which has no room for metadata.

CriticVerify then reports each patch's engine, and the reason why a corrector proposed nothing. A node that edits the
image returns a new tensor, which has no record, so its result is verified as an external edit.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ...critic_core.regions import AlignedPatch, RejectedPatch
from .socket_types import Crops

FramePatches = Sequence[AlignedPatch | RejectedPatch]


class CompositeRecord(NamedTuple):
    crops: Crops
    patches: Sequence[FramePatches]
    engine: str


_records = WeakIdKeyDictionary()


def store_record(image: torch.Tensor, record: CompositeRecord) -> None:
    _records[image] = record


def get_record(image: torch.Tensor, crops: Crops) -> CompositeRecord | None:
    """Return the record of `image` if PatchComposite made it from `crops`, and otherwise None."""
    record: CompositeRecord | None = _records.get(image)
    return record if record and record.crops is crops else None
