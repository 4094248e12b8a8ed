"""Direct convolution on a bf16 unit, in all three passes. The loop nests here serve every `Microkernel`."""
