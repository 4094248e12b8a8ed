"""Authentication, and what each user may see, do and use."""
