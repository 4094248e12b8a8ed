"""A small language for vector code, and the compiler and cache behind it."""
