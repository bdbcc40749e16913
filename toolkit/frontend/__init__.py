"""An engine's side of the core: prompts and settings become requests, and their tokens become text and results."""
