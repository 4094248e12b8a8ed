"""A trained model in the caller's own process, with no server and no MPI. `docs/using.md` describes it."""

from fusefleet.configs.errors import InputError
from fusefleet.inference.model import Model

__all__ = ["InputError", "Model"]
