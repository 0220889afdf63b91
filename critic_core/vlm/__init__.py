"""Optional roles for a vision-language model (VLM), on any of three back ends. See docs/vlm.md."""

from .comfy_clip import ComfyVlm
from .interface import CONVENTIONS, Convention, TruncatedReply, Vlm
from .local import LocalVlm
from .parsing import Answer
from .server import ServerVlm
from .tasks import confirm, find_in_reference, find_inconsistencies, ground, write_tag

__all__ = [
    "CONVENTIONS",
    "Answer",
    "ComfyVlm",
    "Convention",
    "LocalVlm",
    "ServerVlm",
    "TruncatedReply",
    "Vlm",
    "confirm",
    "find_in_reference",
    "find_inconsistencies",
    "ground",
    "write_tag",
]
