"""Measurements that the documentation quotes. None of them is a test."""
