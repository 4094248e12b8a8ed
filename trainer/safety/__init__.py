"""What keeps a run from being lost: the guard, recovery, checkpoints, stops and heartbeats."""
