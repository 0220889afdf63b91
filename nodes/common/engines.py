"""Creates CriticAgent's correctors from its `engine` and model inputs."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP, VAE

from ...critic_core.agent.correctors import TRANSFER, Corrector, create_cascade, critic
from ...critic_core.errors import CriticError
from ...critic_core.klein import corrector as klein
from ...critic_core.kontext import corrector as kontext
from ...critic_core.regions import CropPair, Inspection, Patch
from ..backend.backend import ComfyBackend
from ..backend.encoders import ManagedDetailEncoder
from ..backend.klein import ComfyKleinBackend

ENGINES = ("auto", "transfer", "kontext", "kontext, then transfer", "cascade", "klein")
KLEIN_INPUTS = ("model", "clip", "vae")
MODEL_INPUTS = (*KLEIN_INPUTS, "detail_encoder")


class ModelNotLoadedError(Exception):
    """A corrector needs a lazy input that ComfyUI has not evaluated."""


@dataclass(frozen=True)
class EngineInputs:
    engine: str
    steps: int
    guidance: float
    mode: kontext.Mode
    resolution: int
    model: ModelPatcher | None = None
    clip: CLIP | None = None
    vae: VAE | None = None
    detail_encoder: ManagedDetailEncoder | None = None

    def paint_crops(self, inspection: Inspection, pairs: Sequence[CropPair], *, tag: str, seed: int) -> list[Patch]:
        if not pairs:
            return []
        if self.model is None or self.clip is None or self.vae is None:
            raise ModelNotLoadedError
        if self.engine == "klein" or self.detail_encoder is None:
            klein_backend = ComfyKleinBackend(self.model, self.clip, self.vae)
            return klein.correct_crops(klein_backend, inspection, pairs, tag=tag, seed=seed)
        backend = ComfyBackend(self.model, self.clip, self.vae, self.detail_encoder)
        mode = "fast" if self.engine == "cascade" else self.mode
        config = kontext.SamplingConfig(steps=self.steps, guidance=self.guidance, mode=mode)
        return kontext.correct_crops(backend, inspection, pairs, config=config, tag=tag, seed=seed)


def create_correctors(inputs: EngineInputs, connected_names: Collection[str]) -> tuple[Corrector, Corrector | None]:
    """Return the corrector and its fallback. `connected_names` includes the inputs that are not evaluated yet."""
    engine = inputs.engine
    if engine == "transfer" or (engine == "auto" and not connected_names):
        return TRANSFER, None
    is_klein = engine == "klein" or (engine == "cascade" and "detail_encoder" not in connected_names)
    model_name = "klein" if is_klein else "kontext"
    if missing_names := [name for name in (KLEIN_INPUTS if is_klein else MODEL_INPUTS) if name not in connected_names]:
        raise CriticError(
            f"engine={engine!r}: {model_name} also needs {', '.join(missing_names)}. "
            "Connect them, or select another engine."
        )
    corrector = critic(inputs.paint_crops, inputs.resolution, model_name)
    if engine == "cascade":
        return create_cascade(corrector), None
    return corrector, TRANSFER if engine == "kontext, then transfer" else None
