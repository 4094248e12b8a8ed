"""From a user's spec or upload to something that is known to be sound."""
