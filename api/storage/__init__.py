"""What a coordinator keeps in its home, and how it reads that back."""
