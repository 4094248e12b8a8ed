"""The coordinator's REST API, from Python."""

from fusefleet.client.client import Client
from fusefleet.client.errors import ApiError, ClientError, UnreachableError
from fusefleet.configs.replies import Checkpoint, Dataset, Job, Sweep

__all__ = ["ApiError", "Checkpoint", "Client", "ClientError", "Dataset", "Job", "Sweep", "UnreachableError"]
