"""OpenAI's and Anthropic's HTTP APIs, as a thin layer over the engine and the encoders."""
