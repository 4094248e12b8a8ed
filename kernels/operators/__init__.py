"""The public operators: they check arguments, change layouts, and run the kernels of training one at a time."""
