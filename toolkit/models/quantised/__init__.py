"""Quantised and packed weights."""
