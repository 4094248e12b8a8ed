"""Searches and cross-validation. A sweep is a row in the store that makes ordinary jobs."""
