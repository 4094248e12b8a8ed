"""Looking into a job without training it: `fusefleet check` and `fusefleet profile`."""
