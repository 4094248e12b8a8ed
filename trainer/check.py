"""What can be known about a job without running it. Loads neither MPI nor the compiler."""

import math
from typing import Any

from fusefleet.configs.graph import tensor_shapes
from fusefleet.configs.spec import JobSpec
from fusefleet.trainer.data.sampling import steps_per_epoch
from fusefleet.trainer.job import open_job


def check_job(spec: JobSpec) -> dict[str, Any]:
    """Facts about a job that can start, as JSON values. Any other is an InputError."""
    job = open_job(spec)
    learned = (shape for name, shape in tensor_shapes(job.graph).items() if name.endswith((".weight", ".bias")))
    return {
        "input_shape": list(job.data.input_shape),
        "classes": len(job.data.classes),
        "train_samples": len(job.data.train),
        "val_samples": len(job.data.val or ()),
        "parameters": sum(map(math.prod, learned)),
        "steps_per_epoch": steps_per_epoch(spec.train, len(job.data.train)),
        "total_steps": job.total_steps,
    }
