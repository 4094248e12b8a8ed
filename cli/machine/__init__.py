"""Commands about this machine: a rank on it, its health and its cache."""
