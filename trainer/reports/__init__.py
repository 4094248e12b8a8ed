"""What a rank tells of its training: events, logs, pace and layer statistics."""
