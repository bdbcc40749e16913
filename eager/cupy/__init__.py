"""The CUDA C kernels, for the branchy work on each request. Each op's launcher is the function of its name.

They run on torch's current stream and torch's memory, and neither allocate nor synchronise. Sums are taken in
integers, so the order in which threads arrive changes no bit. An index out of range is skipped, since raising
would take a host read.
"""
