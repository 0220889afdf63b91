"""The Kontext backend on diffusers, for use outside ComfyUI."""
