"""One launch of a job: starting its processes, following them, and judging their end."""
