"""The agent: detect, locate, correct, verify and retry. These are its public names."""

from .correction_loop import Coordinator, Ruling
from .correctors import TRANSFER, Corrector, create_cascade, critic
from .inspection import Assistant

__all__ = ["TRANSFER", "Assistant", "Coordinator", "Corrector", "Ruling", "create_cascade", "critic"]
