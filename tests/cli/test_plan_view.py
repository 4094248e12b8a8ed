"""`check --plan`."""

import json
import re
from pathlib import Path

from fusefleet.cli.specs.overrides import load
from fusefleet.system.topology import Placement
from fusefleet.trainer.engine import Engine
from fusefleet.trainer.job import open_job
from fusefleet.trainer.settings import settings_for
from tests.manual.pages import ROOT

PAGE = (ROOT / "docs" / "architecture.md").read_text()
BLOCK = re.search(r"(?s)```yaml\n(.*?)```", PAGE)[1]


def test_it_lists_the_calls_that_a_rank_makes(fusefleet):
    Path("block.yaml").write_text(BLOCK)
    keys = ["train.reproducible=true", "fleet.ranks=1", "fleet.threads=1"]
    step = json.loads(fusefleet("check", "block.yaml", "--plan", "--json", *(f"--set={key}" for key in keys)).out)[
        "step"
    ]
    job = open_job(load(Path("block.yaml"), keys))
    with Engine(job.graph, settings_for(job, 1, Placement(1, ()))) as engine:
        made = [(call.task.layer, type(call.kernel).__name__) for call in engine.calls]
    assert [(one["layer"], name) for one in step for name in one["calls"]] == made


def test_the_architecture_page_shows_what_is_fused_into_each_pass_of_its_block(fusefleet):
    Path("block.yaml").write_text(BLOCK)
    step = json.loads(fusefleet("check", "block.yaml", "--plan", "--json").out)["step"]
    shown = re.findall(r"^\| `([\w.]+)` \| `(\w+)` \| [^|]+ \| ([^|]*)\|", PAGE, re.M)
    planned = [(one["layer"], one["pass"], one["fused"]) for one in step]
    assert len(shown) >= 6
    assert [row for row in shown if (*row[:2], re.findall(r"`(.*?)`", row[2])) not in planned] == []
    assert "fused in" in fusefleet("check", "block.yaml", "--plan").out
    assert "fused in" not in fusefleet("check", "block.yaml").out
