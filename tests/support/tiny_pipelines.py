"""Kontext and Flux Fill at a tiny size with random weights, saved as diffusers saves the real ones."""

import diffusers
import torch
import transformers

from support.comfyui.install import find_comfyui


def save_pipeline(pipeline_class, directory):
    torch.manual_seed(0)
    transformer = diffusers.FluxTransformer2DModel(
        # Fill also takes the masked image and its mask.
        in_channels=384 if pipeline_class is diffusers.FluxFillPipeline else 64,
        out_channels=64,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=1,
        joint_attention_dim=16,
        pooled_projection_dim=16,
        axes_dims_rope=(4, 6, 6),
        guidance_embeds=True,
    )
    vae = diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[8] * 4,
        norm_num_groups=2,
        latent_channels=16,
        shift_factor=0.1159,
    )
    clip = transformers.CLIPTextConfig(hidden_size=16, intermediate_size=16, num_attention_heads=1, num_hidden_layers=1)
    t5 = transformers.T5Config(d_model=16, d_ff=16, d_kv=16, num_heads=1, num_layers=1)
    comfy = find_comfyui() / "comfy"
    pipeline_class(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        vae=vae,
        text_encoder=transformers.CLIPTextModel(clip),
        tokenizer=transformers.CLIPTokenizer.from_pretrained(comfy / "sd1_tokenizer", model_max_length=77),
        text_encoder_2=transformers.T5EncoderModel(t5),
        tokenizer_2=transformers.AutoTokenizer.from_pretrained(comfy / "text_encoders/t5_tokenizer"),
        transformer=transformer,
    ).save_pretrained(directory)
    return str(directory)
