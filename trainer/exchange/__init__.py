"""What the ranks send each other during a step."""
