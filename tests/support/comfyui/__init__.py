"""A real ComfyUI server for tests: `install` finds it, `server` runs it, `graph` builds prompts, `browser` opens it."""
