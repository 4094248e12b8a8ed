import os
from pathlib import Path

# One cache for the whole run and its child processes, apart from the user's own.
os.environ.setdefault("FUSEFLEET_CACHE", str(Path(__file__).parents[1] / ".tools" / "test-cache"))
