"""`fusefleet train --arch timm:NAME` and its like: the model is converted here, into the output folder."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

from fusefleet.cli.models.convert import require_torch
from fusefleet.configs.errors import InputError
from fusefleet.configs.sections.model import Multiplier
from fusefleet.configs.spec import JobSpec

FILE = "converted.safetensors"


@dataclass(frozen=True)
class Conversion:
    reference: str
    pretrained: bool
    path: Path

    def run(self, spec: JobSpec) -> JobSpec:
        """Converts in a subprocess, since this process may become the coordinator, and PyTorch takes much memory."""
        from fusefleet.api.children import FUSEFLEET

        require_torch()
        command = [*FUSEFLEET, "_convert", self.reference, *["--pretrained"] * self.pretrained]
        text = spec.model_dump_json(exclude_none=True).encode()
        done = subprocess.run(command, input=text, stdout=subprocess.PIPE, check=False)
        said = done.stdout.decode().strip()
        if done.returncode:
            raise InputError(said or f"converting {self.reference} ended with status {done.returncode}")
        if not (self.pretrained or spec.model.weights) or spec.model.multipliers:
            return spec
        # At the rate that suits the other layers, a new head learns little in a small data set's few steps.
        head = Multiplier(layers=(said,), lr_mult=(10, 10))
        return spec.model_copy(update={"model": spec.model.model_copy(update={"multipliers": (head,)})})

    def refuse_another(self, stored: JobSpec) -> None:
        """Refuses a resume that asks for a different model than the job began with."""
        from fusefleet.checkpoints.model_file import origin_of, read_origin

        wanted = origin_of(self.reference, self.pretrained)
        began = (read_origin(self.path) or wanted) if stored.model.file else stored.model.arch or "its own layers"
        if began != wanted:
            raise InputError(f"a resume cannot change the model: this job trains {began}, not {wanted}")
