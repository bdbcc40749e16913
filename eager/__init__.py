"""Hand-written kernels, one folder a back end, under the same file stems as the ops. Nothing here is public."""
