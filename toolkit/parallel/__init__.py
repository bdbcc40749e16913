"""The ranks that torchrun started: their groups, their messages, and their shares of a checkpoint."""
