"""Makes a quantised checkpoint, rounded with error feedback on calibration text."""
