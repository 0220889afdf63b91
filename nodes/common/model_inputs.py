"""Input definitions of the nodes that run a diffusion model."""

from collections.abc import Mapping

from comfy_api.latest import io

from ...critic_core import defaults
from ...critic_core.kontext.corrector import MODES
from .socket_types import DETAIL_ENCODER


def get_unevaluated_inputs(inputs: Mapping[str, object]) -> list[str]:
    """Return the names of the lazy inputs that ComfyUI has not evaluated yet, for `check_lazy_status`."""
    return [name for name, value in inputs.items() if value is None]


def create_model_input(optional: bool = False) -> io.Input:
    tooltip = "The MODEL from LoadCriticLoRA. It is loaded only if there is something to correct."
    return io.Model.Input("model", lazy=True, optional=optional, tooltip=tooltip)


def create_clip_input(optional: bool = False) -> io.Input:
    tooltip = "clip_l and t5xxl, from DualCLIPLoader with type flux."
    return io.Clip.Input("clip", lazy=True, optional=optional, tooltip=tooltip)


def create_vae_input(optional: bool = False) -> io.Input:
    return io.Vae.Input("vae", lazy=True, optional=optional, tooltip="Flux.1's VAE, ae.safetensors.")


def create_detail_encoder_input(optional: bool = False) -> io.Input:
    return DETAIL_ENCODER.Input("detail_encoder", lazy=True, optional=optional, tooltip="From LoadCriticLoRA.")


def create_tag_input() -> io.Input:
    tooltip = "What the object is, in a word or two of English, such as 'bottle'. It is plain text, with no weights."
    return io.String.Input("tag", default=defaults.TAG, tooltip=tooltip)


def create_seed_input() -> io.Input:
    tooltip = "Seed of the initial noise. Another seed gives another attempt."
    return io.Int.Input(
        "seed", default=defaults.SEED, min=0, max=2**64 - 1, control_after_generate=True, tooltip=tooltip
    )


def create_steps_input(tooltip: str = "Euler steps for each crop.", advanced: bool = False) -> io.Input:
    return io.Int.Input("steps", default=defaults.STEPS, min=1, max=1000, advanced=advanced, tooltip=tooltip)


def create_guidance_input() -> io.Input:
    tooltip = f"Flux's embedded guidance. The critic was trained at {defaults.GUIDANCE}."
    return io.Float.Input(
        "guidance", default=defaults.GUIDANCE, min=0, max=100, step=0.1, advanced=True, tooltip=tooltip
    )


def create_mode_input() -> io.Input:
    tooltip = (
        "exact is the paper's sampling. fast updates only the area around the findings in most steps: about a sixth of "
        "the FLOPs and up to 9 GB more memory. Its quality on the released weights is unmeasured."
    )
    return io.Combo.Input("mode", options=list(MODES), default=defaults.MODE, tooltip=tooltip)
