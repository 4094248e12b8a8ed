"""Keeps a coordinator's copy of a run folder up to date with an external fleet's own."""

import base64
import hashlib
import io
import json
import os
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from typing import NoReturn

from fusefleet.client.errors import ClientError
from fusefleet.comms.fleet import Fleet
from fusefleet.external.relay import Relay
from fusefleet.run_folder.folder import RankStatus, RunFolder
from fusefleet.run_folder.stalls import DONE
from fusefleet.system.strict_json import read_json

DOWNLOADING = "downloading"  # the phase before the worker has a heartbeat of its own
INTERVAL_S = 0.5
LOG_BYTES, EVENTS = 1 << 18, 500  # in one report


class Mirror:
    """One for each rank, which sends its heartbeat, log and failure. Rank 0's also sends the events and checkpoints.

    Events and checkpoints go on their own thread, so that a long upload does not hold up the heartbeat.
    """

    def __init__(self, relay: Relay, run: RunFolder, fleet: Fleet, seq: int, log_size: int) -> None:
        """Every rank must call this together, since it gathers their hosts' names."""
        self._relay, self._run, self._fleet, self._rank = relay, run, fleet, fleet.rank
        self._local_ranks = [rank for rank, host in enumerate(fleet.all_gather(fleet.host)) if host == fleet.host]
        self._seq, self._log_base, self._log_sent, self._beat = seq, log_size, 0, 0
        self._sent: dict[str, str] = {}  # each file's SHA-256
        self._sending_heartbeat, self._syncing, self._ending = threading.Lock(), threading.Lock(), threading.Event()

    def start_heartbeat(self) -> None:
        self._repeat(self._send_heartbeat)

    def start_sync(self) -> None:
        """Call this once the run folder holds the files fetched from the coordinator."""
        self._sent = {f"checkpoints/{info.path.name}": info.sha256 for info in self._run.list_checkpoints()}
        if self._rank == 0:
            self._repeat(self._sync)

    def flush(self) -> None:
        if not self._ending.is_set():
            while self._rank == 0 and self._sync():
                pass
            while self._send_heartbeat():
                pass

    def end(self, *, for_the_fleet: bool) -> None:
        """Send all that is left. The coordinator then concludes the launch, if this is `for_the_fleet`."""
        self.flush()
        if not self._ending.is_set():
            self._ending.set()
            if for_the_fleet:
                self._relay.report(rank=self._rank, has_ended=True)

    def end_after_failure(self, *, for_the_fleet: bool = True) -> None:
        with suppress(ClientError, OSError):  # the coordinator has heard from another rank, or will notice the silence
            self.end(for_the_fleet=for_the_fleet)
        self._ending.set()

    def _repeat(self, action: Callable[[], bool]) -> None:
        def run() -> None:
            try:
                while action() or not self._ending.wait(INTERVAL_S):
                    pass
            except (ClientError, OSError) as error:
                if not self._ending.wait(2 * INTERVAL_S):  # being refused is normal when the fleet is ending anyway
                    self._leave(error)

        threading.Thread(target=run, name="mirror", daemon=True).start()

    def _leave(self, error: Exception) -> NoReturn:
        """Exits at once, since any further work would be lost. The launcher ends the other ranks."""
        try:
            print(f"error: rank {self._rank}: {error}", file=sys.stderr, flush=True)
        finally:
            os._exit(1)

    def _send_heartbeat(self) -> bool:
        """True if there is more to send."""
        with self._sending_heartbeat:
            run, log, is_first = self._run, b"", self._rank == min(self._local_ranks)
            with suppress(FileNotFoundError), run.log_path(self._rank).open("rb") as file:
                file.seek(self._log_sent)
                log = file.read(LOG_BYTES)
            failure, status = run.read_failure(), self._status()
            reply = self._relay.report(
                rank=self._rank,
                status=asdict(status),
                failure=failure and asdict(failure),
                log=base64.b64encode(log).decode(),
                log_offset=self._log_base + self._log_sent,
                # Before the worker has locked the folder, it would take other hosts' heartbeats for another fleet's.
                wants_statuses=is_first and status.phase != DOWNLOADING,
            )
            self._log_sent += len(log)
            if reply["stop"] and is_first:
                run.request_stop(reply["stop"])
            for other in reply["statuses"]:
                if other["rank"] not in self._local_ranks:  # so that this host's ranks can name a stalled one
                    run.write_status(RankStatus(**other))
            return len(log) == LOG_BYTES

    def _status(self) -> RankStatus:
        self._beat += 1
        if own := read_json(self._run.path / "ranks" / f"status-{self._rank}.json"):
            status = RankStatus(**own)
            # After its end a rank is only uploading, and that must not pass for progress before then.
            return replace(status, work=status.work + self._relay.bytes_moved) if status.phase == DONE else status
        return RankStatus(
            rank=self._rank,
            host=socket.gethostname(),
            pid=os.getpid(),
            phase=DOWNLOADING,
            beat=self._beat,
            work=self._relay.bytes_moved,
            waiting=self._fleet.is_waiting,  # for this host's download, or for a slower one's
        )

    def _sync(self) -> bool:
        """Events are read first and sent last, so none tells of a checkpoint that is still on its way."""
        with self._syncing:
            events = self._run.read_events(self._seq, EVENTS)
            self._send_small("rollback.json")
            if not self._send_checkpoints():
                return True
            self._send_small("timeline.json")
            if "splits.csv" not in self._sent:  # it never changes, and may be long
                self._send_small("splits.csv")
            if events:
                self._relay.report(rank=self._rank, events=events)
                self._seq = events[-1]["seq"]
            return len(events) == EVENTS

    def _send_checkpoints(self) -> bool:
        """False if they changed while they were being opened."""
        run = self._run
        if not (index := read_json(run.path / "checkpoints.json")):
            return True
        wanted = {f"checkpoints/step-{entry['step']}.h5": entry for entry in index}
        with ExitStack() as held:
            try:  # open all first, or on a slow link they would be pruned before they were sent
                files = {
                    name: held.enter_context((run.path / name).open("rb"))
                    for name, entry in wanted.items()
                    if self._sent.get(name) != entry["sha256"]
                }
            except FileNotFoundError:
                files = {}
                if read_json(run.path / "checkpoints.json") == index:
                    raise
            if read_json(run.path / "checkpoints.json") != index:
                return False
            for name, file in files.items():
                self._send_small(f"evaluations/step-{wanted[name]['step']}.json")
                self._relay.put(name, file, wanted[name]["sha256"])
                self._sent[name] = wanted[name]["sha256"]
        self._send("checkpoints.json", json.dumps(index).encode())
        self._sent = {name: sha for name, sha in self._sent.items() if name in wanted or "/" not in name}
        return True

    def _send_small(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._send(name, (self._run.path / name).read_bytes())

    def _send(self, name: str, content: bytes) -> None:
        if self._sent.get(name) != (sha256 := hashlib.sha256(content).hexdigest()):
            self._relay.put(name, io.BytesIO(content), sha256)
            self._sent[name] = sha256
