"""Commands for a coordinator that several people share."""
