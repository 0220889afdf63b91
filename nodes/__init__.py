"""The ComfyUI nodes, one in each file. `extension` registers them."""
