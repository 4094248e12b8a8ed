"""Runs lists of kernels: memory, threads and programs."""
