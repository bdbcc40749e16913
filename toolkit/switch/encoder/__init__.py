"""The way `encoder`: a call of a transformers encoder, on the built-in one."""
