"""Reads a user's model, and notices whatever would make it compute something else."""
