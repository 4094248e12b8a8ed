"""`fusefleet check`: all that can be known of a job before it runs."""

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fusefleet.cli.specs.precision import advice
from fusefleet.cli.terminal.flags import Json, Overrides, Spec
from fusefleet.cli.terminal.printing import duration, printable, table
from fusefleet.cli.terminal.progress import progress_line
from fusefleet.configs.errors import InputError, some

if TYPE_CHECKING:
    from fusefleet.configs.spec import JobSpec

_MAX_CLASSES = 100  # in the table


def check(
    spec: Spec,
    overrides: Overrides = None,
    sheet: Annotated[Path | None, typer.Option(metavar="PNG", help="Save a sheet of augmented samples.")] = None,
    show_plan: Annotated[bool, typer.Option("--plan", help="Also list the calls of a training step.")] = False,
    as_json: Json = False,
) -> None:
    """Validate a spec and its data, and describe the job.

    It reads the starting weights and every image. The decoded images stay in the cache, so training starts at once.

    Example: fusefleet check spec.yaml --sheet samples.png
    """
    from fusefleet.cli.specs.overrides import load_job_or_trial
    from fusefleet.configs.found import without_found
    from fusefleet.trainer.data.census import census
    from fusefleet.trainer.inspection.check import facts_of, gain_of, plan_of
    from fusefleet.trainer.inspection.plan_view import planned_steps
    from fusefleet.trainer.job import open_job

    if sheet:
        from fusefleet.trainer.data.files.drawing import require_replaceable, write_sheet

        if sheet.suffix.lower() != ".png":
            raise InputError(f"--sheet: {sheet} must end in .png")
        require_replaceable(sheet)
    with progress_line() as progress:
        job = open_job(without_found(load_job_or_trial(spec, overrides)), progress=progress)
        facts = facts_of(job) | census(job.data)
        facts |= {"preprocessing": job.data.preprocessing.as_json(), "notes": job.notes, "bf16_gain": gain_of(job)}
        facts |= {"plan": plan} if (plan := plan_of(job, facts["ranks"] * facts["threads"])) else {}
        facts |= {"step": planned_steps(job, facts["ranks"], facts["threads"])} if show_plan else {}
        if sheet and job.data.rule.is_for_volumes:
            from fusefleet.trainer.data.volumes.sheet import write_volume_sheet

            write_volume_sheet(sheet, job.data, job.spec.data.augment)
        elif sheet:
            write_sheet(sheet, job.data, job.spec.data.augment)
    print(json.dumps(facts) if as_json else "\n\n".join(_paragraphs(facts, job.spec)))


def _paragraphs(facts: dict[str, Any], spec: "JobSpec") -> list[str]:
    layers = [
        (one["name"], one["op"], _shape(one["shape"]), f"{one['parameters']:,}", _fusions(one))
        for one in facts["layers"]
    ]
    counts, unit, kind = facts["class_counts"], " pixels" * spec.data.per_pixel, spec.data.kind
    noun, amounts = (
        ("target", ("min", "mean", "max")) if kind.is_numeric else ("label" if kind.has_targets else "class", ())
    )
    steps = f"{facts['total_steps']:,} steps"
    steps = f"about {steps} in {duration(spec.train.time_budget)}" if spec.train.time_budget else steps
    splits = [name for name in ("train", "val") if name in counts[0]]
    classes = [
        (one["name"], *(f"{one[name]:,}" for name in splits), *(f"{one.get(key, math.nan):.7g}" for key in amounts))
        for one in counts[:_MAX_CLASSES]
    ]
    more = f"\nand {len(counts) - _MAX_CLASSES:,} more; --json lists all" if len(counts) > _MAX_CLASSES else ""
    sizes, rule = facts["image_sizes"], facts["preprocessing"]
    spread = _shape(sizes["commonest"])
    if sizes["different"] > 1:
        spread = f"{_shape(sizes['smallest'])} to {_shape(sizes['largest'])}, most often {spread}"
    resizing = {"whole": "resized whole", "crop": "resized and cropped", "none": "kept at their own scale"}
    mean, std = (", ".join(f"{value:.3g}" for value in rule[key]) for key in ("mean", "std"))
    summary = [
        f"Data: {facts['train_samples']:,} samples to train on and {facts['val_samples']:,} to validate on, "
        f"of {facts['classes']:,} {noun}{'' if facts['classes'] == 1 else 's' if kind.has_targets else 'es'}.",
        f"Volumes: {spread} (depth × height × width), {facts['pixel_type']}."
        if "spacing" in rule
        else f"Images: {spread} (height × width), {facts['pixel_type']}; {resizing[rule['resize']]} "
        f"for an input of {_shape(facts['input_shape'])}; mean {mean}, deviation {std}.",
        *_reading(facts),
        *(_plan(facts["plan"], rule, spec) if "plan" in facts else ()),
        f"Model: {facts['parameters']:,} parameters, for {kind.name} with the loss {spec.loss.name}.",
        f"Run: {steps}, {facts['steps_per_epoch']:,} an epoch, on {facts['ranks']} rank(s) of "
        f"{facts['threads']} thread(s), in about {facts['memory_bytes'] / 2**20:,.0f} MiB.",
        *advice(facts["bf16_gain"]),
        *(f"Note: {printable(note)}" for note in facts["notes"]),
    ]
    levels = [
        (str(number), _shape(one["kernel"]), _shape(one["stride"]), str(one["filters"]))
        for number, one in enumerate(facts.get("plan", {}).get("levels", ()))
    ]
    step = [
        (one["layer"], one["pass"], " ".join(one["calls"] + one["algorithms"]), " ".join(one["fused"]))
        for one in facts.get("step", ())
    ]
    return [
        *([table(("layer", "pass", "calls", "fused in"), step, left=4)] if step else []),
        table(("layer", "op", "output", "parameters", "fusions"), layers, left=2, last=True),
        *([table(("level", "kernel", "stride", "filters"), levels, left=3)] if levels else []),
        table((noun, *(name + unit for name in splits), *amounts), classes) + more,
        "\n".join(summary),
    ]


def _plan(plan: dict[str, Any], rule: dict[str, Any], spec: "JobSpec") -> list[str]:
    parts = [f"{'patch' if spec.data.per_pixel else 'size'} {_shape(plan['patch'])}", f"batch {plan['batch_size']}"]
    parts += ["spacing " + "×".join(f"{step:.4g}" for step in plan["spacing"]) + " mm"] if plan["spacing"] else []
    for way, bounds in dict.fromkeys(zip(plan["normalise"] or (), rule.get("clip", ()), strict=True)):
        parts.append(f"normalise {way}" + (f", clipped to {bounds[0]:.5g} to {bounds[1]:.5g}" if bounds else ""))
    parts += [f"{share:.0%} of the patches on a label"] if (share := plan["foreground_share"]) else []
    return [
        f"Plan: {'; '.join(parts)}.",
        f"Expected time: about {duration(plan['expected_seconds'])}, at roughly {plan['step_seconds']:.2g} s a step.",
    ]


def _reading(facts: dict[str, Any]) -> list[str]:
    """What was found in the data, in the words of the keys that would say otherwise."""
    data, lines = facts["data"], []
    if isinstance(layout := data.get("layout"), dict):
        lines.append("Layout: " + "; ".join(f"{split} in {' and '.join(at.values())}" for split, at in layout.items()))
    if columns := data.get("columns"):
        lines.append(
            "Columns: "
            + ", ".join(
                f"{key} from {some(list(map(str, name))) if isinstance(name, list) else name}"
                for key, name in columns.items()
            )
        )
    if facts["pixel_type"] != "uint8" and facts["preprocessing"]["pixel_range"]:
        lines.append("Range: " + " to ".join(f"{bound:.10g}" for bound in facts["preprocessing"]["pixel_range"]))
    if "ignored" in facts:
        values = data.get("mask_values")
        said = (
            [f"{key} is {name}" if key != name else key for key, name in values.items()]
            if isinstance(values, dict)
            else []
        )
        lines.append(f"Masks: {some(said, 24) or 'class numbers'}; {facts['ignored']:.1%} of the pixels are ignored")
    return [printable(line) for line in lines if line != "Layout: train in ."]


def _fusions(layer: dict[str, Any]) -> str:
    inside = [f"inside {', '.join(layer['fused_into'])}"] if layer["fused_into"] else []
    return " ".join([*inside, *(f"+{word}" for word in layer["fusions"])])


def _shape(sizes: list[int]) -> str:
    return "×".join(map(str, sizes))
