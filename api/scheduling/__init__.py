"""The queues: which job runs next, and where."""
