"""3-D scans and stacks: their files, a plan from what they hold, and patches of them for training."""
