"""Direct calls of a model: for scoring, hand-written loops and beams."""
