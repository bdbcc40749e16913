"""`gs.Engine`: its options, and the models behind it."""
