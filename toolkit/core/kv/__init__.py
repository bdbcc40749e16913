"""The paged KV cache: its blocks, windows, recurrent states and cached prefixes."""
