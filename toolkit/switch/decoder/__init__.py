"""Between transformers' generate and our core: its arguments in, its return types out."""
