"""The engines of `critic fix`, and the options that each one uses."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from .. import defaults
from ..errors import CriticError

if TYPE_CHECKING:
    from ..agent.correctors import Corrector

ENGINES = ("kontext", "transfer", "cascade", "klein")

# The arguments of each model's constructor in `api`.
_KLEIN_OPTIONS = ("base", "steps", "resolution", "compiled")
_KONTEXT_ONLY_OPTIONS = ("lora", "detail_encoder", "guidance", "mode", "strength")
_MODEL_OPTIONS = {"klein": _KLEIN_OPTIONS, "kontext": (*_KLEIN_OPTIONS, *_KONTEXT_ONLY_OPTIONS), "transfer": ()}
# The options of every generative engine.
_SAMPLING_OPTIONS = ("tag", "seed", "feather")


def add_engine_options(parser: argparse.ArgumentParser) -> None:
    """Add the options of the generative engines. Each defaults to None, so that an ignored one can be rejected."""
    add = parser.add_argument_group("the kontext, klein and cascade engines").add_argument
    add("--base", metavar="DIRECTORY", help="the diffusion model in diffusers' layout, or its Hub name")
    add("--fallback", action="store_true", default=None, help="try the transfer where the model failed")
    add("--cascade-model", choices=("klein", "kontext"), help="default: klein, or kontext with one of its options")
    add("--tag", help=f"what the product is (default: from the VLM, or '{defaults.TAG}')")
    add("--seed", type=int, help=f"default {defaults.SEED}")
    add("--steps", type=int, help=f"default {defaults.STEPS} for kontext, {defaults.KLEIN_STEPS} for klein")
    add("--resolution", type=int, help=f"the side of a square crop (default {defaults.RESOLUTION})")
    add("--feather", type=int, help=f"the width of a patch's fade, in pixels (default {defaults.FEATHER})")
    add("--compile", dest="compiled", action="store_true", default=None, help="use torch.compile, for long batches")

    add = parser.add_argument_group("the kontext model").add_argument
    add("--lora", metavar="FILE", help="the critic's lora.safetensors")
    add("--detail-encoder", metavar="FILE", help="the critic's detail_encoder.safetensors")
    add("--guidance", type=float, help=f"default {defaults.GUIDANCE}")
    add("--mode", choices=("exact", "fast"), help=f"fast approximates (default {defaults.MODE}; fast in a cascade)")
    add("--strength", type=float, help=f"of the LoRA (default {defaults.STRENGTH})")


def select_engine(arguments: argparse.Namespace) -> tuple[str, str]:
    """Return the engine and its model. Raises CriticError if an option was given that they would ignore."""
    given_options = {name for name, value in vars(arguments).items() if value is not None}
    engine = arguments.engine or ("kontext" if given_options & {"base", "lora", "detail_encoder"} else "transfer")
    model = engine
    if engine == "cascade":
        model = arguments.cascade_model or ("kontext" if given_options & {*_KONTEXT_ONLY_OPTIONS} else "klein")
    used_options = {*_MODEL_OPTIONS[model]}
    if engine != "transfer":
        used_options |= {*_SAMPLING_OPTIONS, "cascade_model" if engine == "cascade" else "fallback"}
    engine_options = (*_MODEL_OPTIONS["kontext"], *_SAMPLING_OPTIONS, "fallback", "cascade_model")
    if ignored_options := [name for name in engine_options if name in given_options - used_options]:
        flags = ", ".join(
            f"--{'compile' if name == 'compiled' else name.replace('_', '-')}" for name in ignored_options
        )
        description = f"{engine} engine" + f" on {model}" * (model != engine)
        raise CriticError(f"The {description} does not use {flags}. Remove the option, or choose another --engine.")
    return engine, model


def create_corrector(arguments: argparse.Namespace) -> Corrector:
    """Return the selected corrector. A cascade loads its model when a region first needs it."""
    from .. import api

    engine, model = select_engine(arguments)
    if engine == "transfer":
        return api.TRANSFER
    options = {name: value for name in _MODEL_OPTIONS[model] if (value := getattr(arguments, name)) is not None}
    if (engine, model) == ("cascade", "kontext"):
        options.setdefault("mode", "fast")
    create_model = api.kontext if model == "kontext" else api.klein
    corrector = create_model(**options, device=arguments.device, dtype=arguments.dtype, lazy=engine == "cascade")
    return api.cascade(corrector) if engine == "cascade" else corrector
