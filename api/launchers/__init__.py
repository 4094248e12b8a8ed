"""Fleets beyond the coordinator's own host. All of them share its disk, under the same paths."""
