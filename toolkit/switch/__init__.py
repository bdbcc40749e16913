"""Opening and closing scopes, and the stand-ins that put them in the way of transformers."""
