"""One launch of a job, as every rank runs it: find where the run stands, prepare, and train."""

import hashlib
import json
import os
import time
from contextlib import ExitStack
from dataclasses import replace

from fusefleet.checkpoints.format import CheckpointData
from fusefleet.checkpoints.run_state import RunState
from fusefleet.comms.fleet import Fleet
from fusefleet.configs.events import Finished, Resumed, Started
from fusefleet.configs.resume_rules import changes
from fusefleet.configs.spec import JobSpec
from fusefleet.run_folder.resuming import find_resume_point
from fusefleet.system.topology import place_rank, rank_memory, read_topology
from fusefleet.trainer.engine import Engine, EngineSettings
from fusefleet.trainer.job import TrainingJob, open_job
from fusefleet.trainer.loop import Loop, ending, needs_evaluation
from fusefleet.trainer.reports.reporter import Reporter
from fusefleet.trainer.reports.splits import write_splits
from fusefleet.trainer.safety.agreement import all_or_none, refuse_unlike
from fusefleet.trainer.safety.saver import Saver
from fusefleet.trainer.safety.stops import Stopped, StopRequests, stopped_at
from fusefleet.trainer.settings import settings_for
from fusefleet.trainer.start import (
    Plan,
    ResumePoint,
    compare_plans,
    engine_plan,
    fleet_plan,
    refuse_other_data,
    share_position,
)
from fusefleet.trainer.weights.fitting import initial_state


class Launch:
    def __init__(self, spec: JobSpec, fleet: Fleet, stops: StopRequests, report: Reporter, reason: str) -> None:
        self._spec, self._fleet, self._stops, self._report, self._reason = spec, fleet, stops, report, reason
        self._checkpoint: CheckpointData | None = None  # the checkpoint to resume from, on rank 0
        self._notes: list[str] = []  # held back, since a refused launch must leave the events as they were
        self._changed: dict[str, str] = {}  # the keys that differ from the checkpoint's spec, and how
        self._has_started, self._launched_at = False, time.monotonic()

    def run(self) -> Finished:
        fleet, report = self._fleet, self._report
        with ExitStack() as held:
            try:
                job, start = self._open()
                finished = ending(job, start.step, start.run_state) if start else None
                if start and finished and not needs_evaluation(job, start):
                    report.event(self._resumed(start))
                    return finished
                settings = engine_settings(job, fleet, start.plan if start else None)
                report.log(f"rank {fleet.rank} of {fleet.size}, process {os.getpid()}: {replace(settings, plan=None)}")
                with all_or_none(fleet):
                    engine = held.enter_context(Engine(job.graph, settings, fleet, self._progress))
            except Stopped as stopped:
                return stopped_at(report.step, str(stopped))
            self._load(job, engine)
            saver = held.enter_context(Saver(job, engine, fleet, self._announce(engine, settings, start), report))
            if start is None:
                saver.save(0, RunState())
                saver.wait()  # a disk that cannot take it should fail the job now
            return Loop(job, engine, fleet, saver, self._stops, report, self._launched_at).train(start or ResumePoint())

    def _open(self) -> tuple[TrainingJob, ResumePoint | None]:
        """Opens the job and finds its resume point. No checkpoint is changed until the job is known to match."""
        spec, fleet, report, folder = self._spec, self._fleet, self._report, self._report.folder
        with all_or_none(fleet):
            if fleet.rank == 0:
                self._checkpoint = find_resume_point(folder, spec, self._notes.append)
        start = share_position(self._checkpoint, fleet)
        report.step = start.step if start else 0
        with all_or_none(fleet):
            self._progress("loading", 0, 0)
            job = open_job(spec, check_weights=fleet.rank == 0, progress=self._progress, resumed=start)
            # These two each take a pass over the data, so compute them now, while a stop is still honoured at once.
            report.log(f"{job.data.preprocessing}")
            if fleet.local_rank == 0:
                report.log(f"data fingerprint: {job.data.fingerprint}")
            if self._checkpoint:
                refuse_other_data(self._checkpoint, job)
        self._notes += job.notes
        _refuse_unlike_jobs(job, fleet)
        report.total_steps = job.total_steps
        if fleet.rank == 0:
            for note in self._notes:  # at once, in case this launch is stopped before it can report them
                report.log(note)
            if spec.data.path:
                write_splits(folder.splits_path, job.data)
            folder.resume_from(start.step if start else None, spec.checkpoint)
        changed = changes(self._checkpoint.spec, spec) if self._checkpoint else {}
        self._changed = fleet.all_gather(changed)[0]
        for change in changed.values():
            report.say(change)
        return job, start

    def _load(self, job: TrainingJob, engine: Engine) -> None:
        checkpoint, self._checkpoint, self._has_started = self._checkpoint, None, True
        if checkpoint:
            engine.load(checkpoint.model, checkpoint.solver)
        else:
            engine.load(initial_state(job.graph, job.spec, job.data) if self._fleet.rank == 0 else None)

    def _announce(self, engine: Engine, settings: EngineSettings, start: ResumePoint | None) -> Plan:
        report = self._report
        started = Started(
            ranks=self._fleet.size,
            threads=settings.threads,
            isa=engine.isa,
            precision=engine.precision,
            sync_bn=settings.sync_bn,
        )
        plan = fleet_plan(started, engine, self._fleet, self._spec.comms)
        for note in engine.notes:
            report.log(note)
        report.log(f"plan: {json.dumps(plan)}")
        report.event(started)
        if start:
            report.event(self._resumed(start))
            report.say(compare_plans(start.plan, plan, list(self._changed)))
        if repeats := engine.repeats:
            report.say(f"to save memory, each backward pass repeats {repeats} operations of the forward pass")
        for note in self._notes:
            report.note(note)
        return plan

    def _resumed(self, start: ResumePoint) -> Resumed:
        return Resumed(step=start.step, reason=self._reason, changes=tuple(self._changed.values()) or None)

    def _progress(self, phase: str, done: int, total: int) -> None:
        if self._has_started:  # some kernels are compiled only when they are first needed
            self._report.progress(phase, done, total)
        else:
            self._report.preparing(phase, done, total)
            self._stops.check()


def _refuse_unlike_jobs(job: TrainingJob, fleet: Fleet) -> None:
    """Each host reads the data for itself, and a file can be missing or unreadable on just one."""
    data = job.data
    mine = f"{len(data.train)} + {len(data.val or ())} samples of {data.input_shape} in {len(data.classes)} classes"
    refuse_unlike(fleet, mine, "give all hosts the same data")
    samples = f"samples whose fingerprint is {data.fingerprint[:12]}" if fleet.local_rank == 0 else None
    refuse_unlike(fleet, samples, "give all hosts the same data")
    if fleet.size > 1:  # compare the keys that decide what a step does
        document = job.spec.model_dump_json(include={"seed", "train", "comms", "guard", "checkpoint"})
        digest = hashlib.sha256(f"{document} {job.graph}".encode()).hexdigest()[:12]
        refuse_unlike(fleet, f"a spec whose digest is {digest}", "give all hosts the same spec")


def engine_settings(job: TrainingJob, fleet: Fleet, plan: Plan | None = None) -> EngineSettings:
    """Collective, since the ranks on a host divide its CPUs. `plan` is the stored one, on a resume."""
    topology, mine = read_topology(), engine_plan(plan or {}, fleet.rank)
    masks = [cpus for host, cpus in fleet.all_gather((fleet.host, topology.cpus)) if host == fleet.host]
    placement = place_rank(topology, masks, fleet.local_rank, job.spec.fleet.threads)
    if plan and mine and job.spec.fleet.threads == "auto" and plan.get("ranks") == fleet.size:
        threads = min(mine.get("threads", placement.threads), placement.threads)  # the order of sums depends on it
        placement = place_rank(topology, masks, fleet.local_rank, threads)
    return replace(settings_for(job, fleet.size, placement, rank_memory(len(masks))), plan=mine)
