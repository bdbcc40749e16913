"""Opens llama.cpp's GGUF files."""
