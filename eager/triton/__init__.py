"""The Triton kernels, under the ops' file stems. Each op's launcher is the function of its name.

Offsets are 64-bit. Values are converted to float32 as they are loaded, and rounded once as they are stored. A tile's
shape follows from the model's sizes alone, so nothing is autotuned. Counts that change from step to step are not
specialised on. An index out of range is masked, since raising would take a host read.

If a launcher picks between kernels, its file has a function `variant`, which takes the op's arguments and names the
pick. The self-test in `eager/cuda` tries each variant before its first use.
"""
