"""The machine, its files and its text: what any other folder may need."""
