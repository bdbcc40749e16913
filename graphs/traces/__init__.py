"""A function of torch calls, traced once, and the ways to run the trace: natively, compiled or call by call."""
