"""`gs.Engine`: requests from any thread, on the same loop as the decorator's."""
