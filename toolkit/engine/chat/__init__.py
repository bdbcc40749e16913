"""Conversations: messages, tools and images into a prompt, and a reply out of tokens."""
