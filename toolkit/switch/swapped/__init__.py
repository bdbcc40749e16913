"""A model's own code, with our ops in place of torch's heavy ones."""
