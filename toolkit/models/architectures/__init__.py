"""The descriptions that read each built-in architecture into the decoder."""
