"""The ranks that torchrun started: their groups, their messages, and the requests that rank 0 routes to them."""
