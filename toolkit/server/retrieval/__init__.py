"""Embedding models and rerankers, whose clients share batches."""
