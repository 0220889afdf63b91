"""Random weights for DreamSim's ensemble, in the files that the dreamsim package would download."""

import torch
from dreamsim.feature_extraction.vision_transformer import DINOHead, vit_base
from peft import LoraConfig
from safetensors.torch import save_file

RANK = 2
# Like the hubconf.py of DINO's repository, this imports a module named `utils` from its own directory.
_HUB_FILES = {
    "hubconf.py": "from utils import create_model as dino_vitb16\n",
    "utils.py": """import pathlib
import torch
from dreamsim.feature_extraction.vision_transformer import vit_base

def create_model():
    model = vit_base()
    model.load_state_dict(torch.load(pathlib.Path(__file__).with_name("weights.pth")), assign=True)
    return model
""",
}


def write_dreamsim_weights(directory):
    """Fill dreamsim's cache `directory`, so that it loads without a network."""
    generator = torch.Generator().manual_seed(0)
    tensors_by_shape = {}

    def get_tensor(*shape):
        """Tensors of one shape share their storage, which keeps the files small."""
        if shape not in tensors_by_shape:
            tensors_by_shape[shape] = torch.randn(shape, generator=generator) * shape[-1] ** -0.5
        return tensors_by_shape[shape]

    def get_weights(model):
        return {
            key: torch.ones(value.shape) if "norm" in key and key.endswith("weight") else get_tensor(*value.shape)
            for key, value in model.state_dict().items()
        }

    backbone, head = get_weights(vit_base()), get_weights(DINOHead(768, 2048))
    repository = directory / "facebookresearch_dino_main"
    repository.mkdir(parents=True)
    for name, source in _HUB_FILES.items():
        (repository / name).write_text(source)
    torch.save(backbone, repository / "weights.pth")
    head["last_layer.weight"] = head["last_layer.weight_v"]
    student = {f"module.head.{key}": value for key, value in head.items()}
    torch.save({"student": student}, directory / "dino_vitb16_pretrain.pth")
    clip = {"pos_drop.weight": torch.ones(768), "pos_drop.bias": torch.zeros(768), "proj": get_tensor(768, 512)}
    for name in ("clip", "open_clip"):
        torch.save({"state_dict": backbone | clip}, directory / f"{name}_vitb16_pretrain.pth.tar")

    LoraConfig(r=RANK, lora_alpha=RANK, target_modules=["qkv"]).save_pretrained(directory / "ensemble_lora")
    adapter = {
        f"base_model.model.extractor_list.{model}.model.blocks.{block}.attn.qkv.{factor}.weight": tensor.clone()
        for model in range(3)
        for block in range(12)
        for factor, tensor in {"lora_A": get_tensor(RANK, 768), "lora_B": get_tensor(3 * 768, RANK)}.items()
    }
    save_file(adapter, directory / "ensemble_lora/adapter_model.safetensors")
