"""Seeded faults during real jobs. `make soak` runs it whole, and the tests run each kind of fault once."""
