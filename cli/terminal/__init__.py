"""What all commands share: flags, tables and progress."""
