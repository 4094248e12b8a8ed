"""Generated vector kernels, the threads that run them, and the tuner that chooses among them."""
