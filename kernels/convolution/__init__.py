"""Convolution in its three passes, direct and by Winograd's algorithm."""
