import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from comfy_api.latest import io

from ..critic_core import defaults
from ..critic_core.agent.inspection import Assistant, localize_findings
from ..critic_core.api import Critic
from ..critic_core.regions import Inspection
from ..critic_core.reporting.report import Outcome
from ..critic_core.utils.progress import enter_stage
from .backend.model_management import get_model_store
from .backend.progress import map_with_progress
from .common import input_definitions, model_inputs, outputs
from .common.conversion import get_broadcast_item
from .common.detection import inspect_batch
from .common.engines import ENGINES, MODEL_INPUTS, EngineInputs, ModelNotLoadedError, create_correctors
from .common.image_inputs import select_inputs
from .common.result_cache import get_or_compute
from .common.review import Review
from .common.scaling import create_scale_inputs, scale_batch
from .common.socket_types import CATEGORY, DECISIONS


class CriticAgent(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="CriticAgent",
            display_name="Critic Agent",
            category=CATEGORY,
            description="The whole pipeline in one node: detects, corrects and verifies, in rounds.",
            is_input_list=True,
            has_intermediate_output=True,
            inputs=[
                *input_definitions.create_image_inputs(),
                model_inputs.create_model_input(optional=True),
                model_inputs.create_clip_input(optional=True),
                model_inputs.create_vae_input(optional=True),
                model_inputs.create_detail_encoder_input(optional=True),
                io.Combo.Input(
                    "engine",
                    list(ENGINES),
                    default="auto",
                    tooltip="auto is kontext if its models are connected, and otherwise transfer, which needs none. "
                    "klein is FLUX.2 klein 4B. cascade tries the transfer first, and sends what fails to kontext in "
                    "fast mode if detail_encoder is connected, and otherwise to klein.",
                ),
                io.Int.Input(
                    "rounds",
                    default=defaults.ROUNDS,
                    min=1,
                    max=defaults.MAX_ROUNDS,
                    tooltip="The maximum number of attempts for one region. Each uses another strategy.",
                ),
                io.String.Input(
                    "tag",
                    default="",
                    tooltip=f"The product's name in the prompt. If empty, a VLM names it, or it is '{defaults.TAG}'.",
                ),
                model_inputs.create_seed_input(),
                model_inputs.create_steps_input("Euler steps for each crop, for kontext.", advanced=True),
                model_inputs.create_guidance_input(),
                model_inputs.create_mode_input(),
                input_definitions.create_resolution_input(),
                input_definitions.create_feather_input(),
                *input_definitions.create_detection_inputs(),
                *input_definitions.create_localization_inputs(),
                *input_definitions.create_decision_inputs(),
                DECISIONS.Input("decisions", optional=True, tooltip="From CriticReview, which then shows the result."),
                *create_scale_inputs(),
            ],
            outputs=outputs.create_result_outputs(),
        )

    @classmethod
    def check_lazy_status(cls, **inputs: Any) -> list[str]:
        """Run the job without the diffusion models, and request them only if it reaches a sampling step."""
        # In this call ComfyUI pairs each value of an Autogrow input with its name.
        views = inputs.pop("more_views", None)
        inputs["more_views"] = {name: items for items, name in views.values()} if isinstance(views, dict) else {}
        if unevaluated_names := _get_unevaluated_models(inputs):
            try:
                _process_items(inputs)
            except ModelNotLoadedError:
                return unevaluated_names
        return []

    @classmethod
    def execute(cls, **inputs: Any) -> io.NodeOutput:
        results = _process_items({"more_views": {}} | inputs)
        inspections = [inspection for batch, _ in results for inspection in batch]
        return outputs.build_result(inspections, [outcomes for _, outcomes in results])


@dataclasses.dataclass(frozen=True)
class _LoopInputs:
    rounds: int
    seed: int
    feather: int
    sensitivity: float
    tag: str
    vlm: Assistant | None = None
    decisions: Review | None = None
    scale: float = 1
    upscaled: torch.Tensor | None = None


def _get_unevaluated_models(inputs: Mapping[str, Any]) -> list[str]:
    return [name for name in MODEL_INPUTS if name in inputs and inputs[name][0] is None]


def _process_items(inputs: Mapping[str, Any]) -> list[tuple[list[Inspection], list[Outcome]]]:
    return map_with_progress(lambda index: _process_item(inputs, index), range(len(inputs["image"])))


def _process_item(inputs: Mapping[str, Any], index: int) -> tuple[list[Inspection], list[Outcome]]:
    """Return the inspections and outcomes of one list item. `execute` reuses what `check_lazy_status` computed."""
    values = {name: get_broadcast_item(items, index) for name, items in inputs.items() if name != "more_views"}
    settings = select_inputs(_LoopInputs, values)
    connected_models = [name for name in MODEL_INPUTS if name in inputs]
    corrector, fallback = create_correctors(select_inputs(EngineInputs, values), connected_models)
    is_dry_run = bool(_get_unevaluated_models(inputs))
    critic = Critic(
        corrector=corrector,
        fallback=fallback,
        sensitivity=settings.sensitivity,
        rounds=settings.rounds,
        seed=settings.seed,
        feather=settings.feather,
        # Only a diffusion model uses the tag that the VLM writes.
        assistant=None if is_dry_run else settings.vlm,
        models=get_model_store(),
    )

    def locate_findings(inspection: Inspection) -> Inspection:
        if settings.decisions:
            inspection = settings.decisions.apply_to(inspection)
        return localize_findings(inspection, assistant=settings.vlm)

    def inspect_item() -> list[Inspection]:
        with enter_stage("detect", 0, 0.9):
            inspections = inspect_batch(inputs, index)
        with enter_stage("locate", 0.9, 1):
            return scale_batch(map_with_progress(locate_findings, inspections), settings.scale, settings.upscaled)

    def correct_item() -> list[Outcome]:
        return map_with_progress(lambda inspection: critic.correct(inspection, settings.tag), inspections)

    image = inputs["image"][index]
    key = index, sorted((name, items) for name, items in inputs.items() if name not in MODEL_INPUTS)
    with enter_stage("detect", 0, 0.5):
        inspections = get_or_compute(image, ("inspect", key), inspect_item)
    with enter_stage("correct", 0.5, 1):
        if is_dry_run:
            return inspections, get_or_compute(image, ("correct", connected_models, key), correct_item)
        return inspections, correct_item()
