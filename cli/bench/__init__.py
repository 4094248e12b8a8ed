"""`fusefleet bench`, and the timed contestants that it shares with the benchmarks."""
