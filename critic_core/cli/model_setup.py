"""The model store and the VLM that the options select."""

from __future__ import annotations

import argparse

from .. import vlm
from ..agent.inspection import ROLES, Assistant
from ..errors import CriticError
from ..model_store import ModelStore, get_default_store


def create_model_store(arguments: argparse.Namespace) -> ModelStore:
    options = (arguments.models, arguments.device, arguments.dtype)
    return ModelStore(*options) if any(options) else get_default_store()


def create_assistant(arguments: argparse.Namespace, models: ModelStore) -> Assistant | None:
    if not arguments.vlm and arguments.vlm_server is None:
        if arguments.vlm_roles is not None or arguments.vlm_convention:
            raise CriticError("--vlm-roles and --vlm-convention have no effect without --vlm or --vlm-server.")
        return None
    roles = ROLES if arguments.vlm_roles is None else arguments.vlm_roles.replace(",", " ").split()
    if unknown_roles := set(roles) - set(ROLES):
        raise CriticError(f"--vlm-roles: expected some of {', '.join(ROLES)}, got {', '.join(sorted(unknown_roles))}.")
    if arguments.vlm_server is not None:
        return Assistant(vlm.ServerVlm(arguments.vlm or "", arguments.vlm_server, arguments.vlm_convention), roles)
    model = vlm.LocalVlm(arguments.vlm, arguments.vlm_convention, models)
    # This reads the model's configuration, so that a wrong name ends the run before the first job.
    _ = model.convention
    return Assistant(model, roles)
