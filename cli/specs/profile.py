"""`fusefleet profile`: where a step's time goes."""

import dataclasses
import json
from typing import TYPE_CHECKING, Annotated

import typer

from fusefleet.cli.specs.precision import advice
from fusefleet.cli.terminal.flags import Json, Overrides, Spec
from fusefleet.cli.terminal.progress import progress_line

if TYPE_CHECKING:
    from fusefleet.trainer.inspection.profile import Profile


def profile(
    spec: Spec,
    overrides: Overrides = None,
    steps: Annotated[
        int, typer.Option(min=1, max=10_000, metavar="N", help="Each call's time is its median over so many.")
    ] = 5,
    as_json: Json = False,
) -> None:
    """Time each layer and pass on this machine.

    It runs as one rank with the whole batch.

    Example: fusefleet profile spec.yaml --set train.precision=bf16
    """
    from fusefleet.cli.specs.overrides import load
    from fusefleet.trainer.inspection.profile import profile_job
    from fusefleet.trainer.job import open_job

    with progress_line() as progress:
        result = profile_job(open_job(load(spec, overrides), progress=progress), steps, progress)
    fields = dataclasses.asdict(result, dict_factory=lambda pairs: {name.rstrip("_"): value for name, value in pairs})
    print(json.dumps(fields) if as_json else _table(result))


def _table(result: "Profile") -> str:
    total = sum(row.seconds for row in result.rows)
    width = max(len("layer"), *(len(row.layer) for row in result.rows))
    lines = [f"{'layer':{width}}  {'pass':15}  {'algorithm':18}  {'ms':>8}  of step  arithmetic  bandwidth"]
    for row in result.rows:
        arithmetic = f"{row.arithmetic:.0%}" if row.arithmetic else ""
        lines.append(
            f"{row.layer:{width}}  {row.pass_:15}  {row.algorithm:18}  {row.seconds * 1e3:8.2f}  "
            f"{row.seconds / total:7.1%}  {arithmetic:>10}  {row.bandwidth:9.0%}"
        )
    in_bf16 = f"{result.peak.bf16_flops / 1e9:.0f} in bf16, " if result.peak.bf16_flops else ""
    return "\n".join(
        [
            *lines,
            "",
            f"A step of {result.batch} takes {total * 1e3:.1f} ms: {result.batch / total:,.0f} images/s, "
            f"with {result.arena_bytes / 2**20:,.0f} MiB of buffers.",
            f"{result.isa}, {result.precision}, {result.threads} thread(s). Measured peaks: "
            f"{result.peak.flops / 1e9:.0f} GFLOP/s in float32, {in_bf16}{result.peak.bandwidth / 1e9:.1f} GB/s.",
            *advice(result.bf16_gain),
        ]
    )
