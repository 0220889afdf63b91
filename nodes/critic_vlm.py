from comfy.sd import CLIP
from comfy_api.latest import io

from ..critic_core import defaults, vlm
from ..critic_core.agent.inspection import ROLES, Assistant
from ..critic_core.errors import CriticError
from ..critic_core.vlm.server import URL_VARIABLE
from .backend.model_management import get_model_store
from .common.socket_types import CATEGORY, VLM

_ROLE_TOOLTIPS = {
    "detect": "Look for defects, in addition to the built-in detector.",
    "find": "Locate findings in the reference where registration fails.",
    "tag": "Name the product for a diffusion model's prompt, where no tag is given.",
}


class CriticVLM(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="CriticVLM",
            display_name="Critic VLM",
            category=CATEGORY,
            description="An optional vision-language model for InconsistencyDetect, ReferenceFind and CriticAgent.",
            inputs=[
                io.Clip.Input(
                    "clip", optional=True, tooltip="A CLIP that can generate, such as Qwen3-VL from CLIPLoader."
                ),
                # There is no address widget, so that a downloaded workflow cannot send images anywhere.
                io.Combo.Input(
                    "source",
                    ["clip", "transformers", "server"],
                    default="clip",
                    tooltip="The connected CLIP, a transformers model on this machine, or the OpenAI-compatible server "
                    f"that the environment variable {URL_VARIABLE} names.",
                ),
                io.String.Input(
                    "model", default=defaults.VLM, tooltip="The model's name, for transformers or a server."
                ),
                *(io.Boolean.Input(role, default=True, tooltip=_ROLE_TOOLTIPS[role]) for role in ROLES),
                io.Combo.Input(
                    "convention",
                    ["from the model", *vlm.CONVENTIONS],
                    default="from the model",
                    advanced=True,
                    tooltip="How the model writes boxes: in thousandths (Qwen3-VL) or pixels (Qwen2.5-VL).",
                ),
            ],
            outputs=[VLM.Output(display_name="vlm", tooltip="For the vlm input of the other nodes.")],
        )

    @classmethod
    def execute(
        cls, source: str, model: str, convention: str, clip: CLIP | None = None, **roles: bool
    ) -> io.NodeOutput:
        if (source == "clip") != (clip is not None):
            raise CriticError(f"source={source!r}: connect clip if source is 'clip', and only then.")
        selected_convention = next((each for each in vlm.CONVENTIONS if each == convention), None)
        if source == "clip":
            backend = vlm.ComfyVlm(clip, selected_convention)
        elif source == "server":
            backend = vlm.ServerVlm(model, convention=selected_convention)
        else:
            backend = vlm.LocalVlm(model, selected_convention, get_model_store())
        return io.NodeOutput(Assistant(backend, tuple(role for role in ROLES if roles[role])))
