"""Adapters to ComfyUI's model internals."""
