"""How an engine's results reach their readers: jobs, streams, a queue to another process, and files of logits."""
