"""The HTTP routes. They check and translate; the scheduler and the run folder do the work."""
