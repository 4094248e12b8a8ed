"""Image files: finding them, decoding them once, and reading them back. Only this package imports Pillow."""
