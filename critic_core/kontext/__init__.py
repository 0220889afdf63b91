"""The ImageCritic model on FLUX.1 Kontext: prompt, detail encoder, LoRA, sampling and weight files."""
