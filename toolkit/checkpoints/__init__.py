"""Loads models and tokenizers by name or folder, whole or as one rank's shard."""
