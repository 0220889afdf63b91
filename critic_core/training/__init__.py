"""Training on accelerate: a LoRA and a detail encoder on Kontext, or a small Flux model from scratch."""
