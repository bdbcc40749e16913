"""The built-in encoder: BERT and its relatives, on packed tokens."""
