"""What all commands share: flags, tables, progress and signals."""
