"""The output directory of a run, and the state file that it resumes from."""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from ..errors import CriticError
from ..kontext.checkpoint import ENCODER_FILE, LORA_FILE
from ..utils.files import get_file_identity, write_atomically
from ..utils.settings import describe_changed_settings

STATE_FILE = "state.pt"
FORMAT_VERSION = 1
VALIDATION_DIRECTORY = "validation"


def check_output_directory(directory: Path, input_paths: Iterable[Path] = ()) -> None:
    """Raise `CriticError` if a run in `directory` would overwrite one of `input_paths` or an unrelated file."""
    if directory.exists() and not directory.is_dir():
        raise CriticError(f"The output {directory} is a file. Choose a directory.")
    output_identities = {get_file_identity(directory / name) for name in (LORA_FILE, ENCODER_FILE)}
    for path in input_paths:
        if get_file_identity(path) in output_identities:
            raise CriticError(
                f"This run would overwrite its input {path}. Copy it, or choose another output directory."
            )
    if not (directory / STATE_FILE).exists():
        for pattern in ("*.safetensors", f"{VALIDATION_DIRECTORY}/[0-9]*-[0-9].png"):
            if path := next(directory.glob(pattern), None):
                raise CriticError(f"This run would overwrite files such as {path}. Choose another output directory.")


@dataclass(frozen=True)
class TrainingState:
    """The trained weights and the optimizer state. Random state is derived from the step, so none is stored."""

    directory: Path
    # The settings that a resumed run must share with the stored one.
    identity: Mapping[str, object]
    parameters: Mapping[str, nn.Parameter]
    optimizer: torch.optim.Optimizer

    def save_step(self, step: int) -> None:
        state = {
            "format": FORMAT_VERSION,
            "step": step,
            "identity": dict(self.identity),
            "weights": {name: parameter.detach() for name, parameter in self.parameters.items()},
            "optimizer": self.optimizer.state_dict(),
        }
        buffer = io.BytesIO()
        torch.save(state, buffer)
        write_atomically(self.directory / STATE_FILE, buffer.getvalue())

    def restore_step(self) -> int:
        """Load the stored state, and return the number of completed steps: 0 if there is no state file."""
        path = self.directory / STATE_FILE
        if not path.exists():
            return 0
        try:
            state = torch.load(path, "cpu", weights_only=True)
            if state["format"] != FORMAT_VERSION:
                raise CriticError(f"{path} has format version {state['format']}. Update ImageCritic to read it.")
            changes = describe_changed_settings(state["identity"], self.identity)
        except (RuntimeError, EOFError, OSError, pickle.UnpicklingError, LookupError, TypeError) as error:
            raise CriticError(f"{path} is corrupt or not a training state. Choose another output directory.") from error
        if _get_shapes(state["weights"]) != _get_shapes(self.parameters):
            changes.append("the trained parameters or their rank differ")
        if changes:
            raise CriticError(
                f"{self.directory} contains another run ({'; '.join(changes)}). Choose another output directory."
            )
        for name, parameter in self.parameters.items():
            parameter.data.copy_(state["weights"][name])
        self.optimizer.load_state_dict(state["optimizer"])
        return state["step"]


def _get_shapes(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}
