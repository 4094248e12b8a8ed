"""Commands that talk to a coordinator."""
