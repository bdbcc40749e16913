"""Between transformers' generate and our loop: its arguments in, its return types out."""
