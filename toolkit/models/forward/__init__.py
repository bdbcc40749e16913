"""The decoder's forward pass, written in ops."""
