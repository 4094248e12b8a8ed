"""Ways to start a fleet, one to a file. `base.py` has their interface."""
