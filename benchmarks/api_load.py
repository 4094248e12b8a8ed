"""How quickly a coordinator answers with 100,000 stored jobs, a job of a million events, and 500 clients polling.

    python -m benchmarks.api_load

It starts `fusefleet serve` on loopback, on a home that it fills itself. Half of the stored jobs are queued behind one
that must wait, so that the scheduler has them to look past. Half of the clients are members, whose lists are filtered.
Each sends a request of a random kind, waits for the reply, pauses, and sends the next. It exits with 1 if the 99th
percentile or the growth of memory is over its limit.
With `--streams`, that many idle event streams are open meanwhile, and what they cost alone is measured first.
"""

import argparse
import asyncio
import json
import os
import random
import re
import secrets
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import psutil

from fusefleet.api.storage.home import Home
from fusefleet.api.storage.record import Record
from fusefleet.api.storage.store import Store
from fusefleet.client import Client
from fusefleet.configs.replies import Job, State
from fusefleet.configs.spec import validate_spec

LIMIT_MS = 100
GROWTH_LIMIT_MIB = 16
BLOWUP_EVERY = 20_000
IDLE_S = 15
MEMBERS = 20  # who own the finished jobs
LONG = "long"  # the id of the job with all the events
HEAD = f"{1:012x}"  # and of the first in the queue

Routes = dict[str, Callable[[random.Random], str]]


def fill_home(home: Home, jobs: int, events: int) -> None:
    spec = validate_spec({"model": {"arch": "resnet18"}, "data": {"builtin": "synthetic"}})
    job = Job(
        id=LONG,
        name="job",
        spec=spec.model_dump(mode="json", exclude_none=True),
        total_steps=events,
        created_at=datetime.now(UTC),
    )
    queued = Record(job=job, ranks=1, threads=1, memory=1 << 30)
    finished = queued.stopped(State.SUCCEEDED).with_job(step=events, metrics={"loss": 0.3127, "accuracy": 0.9142})
    home.job(LONG).out.mkdir(parents=True)
    with closing(Store(home.database)) as store:
        store.add(finished.replace(seq=events, blowups=tuple(range(BLOWUP_EVERY, events + 1, BLOWUP_EVERY))))
    records = (
        queued.with_job(id=f"{n:012x}") if n % 2 else finished.with_job(id=f"{n:012x}", owner=f"user{n // 2 % MEMBERS}")
        for n in range(jobs - 1)
    )
    with closing(sqlite3.connect(home.database)) as db, db:  # in one transaction, where the store would sync each
        rows = (
            (record.job.id, record.job.state.value, record.job.owner, record.model_dump_json()) for record in records
        )
        db.executemany("INSERT INTO jobs (id, state, owner, record) VALUES (?, ?, ?, ?)", rows)

    # It waits for room on the disk, since its last checkpoint claims to be larger than any.
    (shelf := home.job(HEAD).out / "checkpoints").mkdir(parents=True)
    (shelf / "step-0.h5").touch()
    huge = {"name": "step-0", "step": 0, "size": 1 << 62, "sha256": "", "score": None}
    (shelf.parent / "checkpoints.json").write_text(json.dumps([huge]))

    step = {"type": "step", "epoch": 1, "loss": 2.302585092994046, "lr": 0.09876543210987654}
    step |= {"images_per_s": 1234.5678901234567, "comm_wait_s": 0.0012345678901234567}
    blowup = {"type": "blowup", "rank": 0, "layer": "fc", "phase": "forward", "kind": "nan", "action": "skip"}
    ends = [json.dumps(event)[1:] for event in (step, blowup)]
    with (home.job(LONG).out / "events.jsonl").open("w") as file:
        for seq in range(1, events + 1):
            file.write(f'{{"seq": {seq}, "time": 1800000000.123, "step": {seq}, {ends[seq % BLOWUP_EVERY == 0]}\n')


def routes_for(jobs: int, events: int, member: int | None) -> Routes:
    own = range(jobs - 1) if member is None else range(2 * member, jobs - 1, 2 * MEMBERS)
    long = f"/v1/jobs/{LONG}"
    return {
        "a job": lambda chance: f"/v1/jobs/{chance.choice(own):012x}",
        "100 jobs": lambda chance: f"/v1/jobs?cursor={chance.randrange(jobs) + 1}",
        "the newest events": lambda chance: f"{long}/events?after={max(events - chance.randrange(20), 0)}",
        "1,000 events": lambda chance: f"{long}/events?after={chance.randrange(events)}",
        "blow-ups": lambda _: f"{long}/blowups",
        "checkpoints": lambda _: f"{long}/checkpoints",
    }


async def poll(
    number: int, port: int, token: str, routes: Routes, options: argparse.Namespace, times: dict[str, list[float]]
) -> None:
    """Plain HTTP/1.1 on a stream. A full client would cost more than the server, and its delay would be measured."""
    chance, end = random.Random(number), time.monotonic() + options.seconds
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    while time.monotonic() < end:
        await asyncio.sleep(chance.uniform(0, 2 * options.pause))
        kind = chance.choice(list(routes))
        request = f"GET {routes[kind](chance)} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {token}\r\n\r\n"
        start = time.perf_counter()
        writer.write(request.encode())
        head = await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
        times[kind].append(1000 * (time.perf_counter() - start))
        if not head.startswith(b"HTTP/1.1 200"):
            raise RuntimeError(f"{kind}: {body.decode()}")
    writer.close()


def open_streams(held: ExitStack, server: psutil.Process, port: int, token: str, count: int) -> None:
    head = f"Host: localhost\r\nAuthorization: Bearer {token}\r\nAccept: text/event-stream"
    for _ in range(count):
        stream = held.enter_context(socket.create_connection(("127.0.0.1", port)))
        stream.sendall(f"GET /v1/jobs/{HEAD}/events HTTP/1.1\r\n{head}\r\n\r\n".encode())
        assert stream.recv(4096).startswith(b"HTTP/1.1 200")
    before = sum(server.cpu_times()[:2])
    time.sleep(IDLE_S)
    print(f"with {count} idle streams it uses {(sum(server.cpu_times()[:2]) - before) / IDLE_S:.1%} of a core")


async def measure(
    server: psutil.Process, port: int, token: str, options: argparse.Namespace
) -> tuple[dict[str, list[float]], list[float]]:
    """Each kind's times in ms, and the server's memory in MiB after each quarter of the run."""
    times, memory = defaultdict(list), []
    with Client(f"http://127.0.0.1:{port}", token) as client:
        tokens = [client.create_user(f"user{number}").token for number in range(MEMBERS)]
        client.share("job", LONG, ["*"])
    kinds = [(token, routes_for(options.jobs, options.events, None))] * MEMBERS
    kinds += [(own, routes_for(options.jobs, options.events, member)) for member, own in enumerate(tokens)]
    clients = asyncio.gather(*(poll(n, port, *kinds[n % len(kinds)], options, times) for n in range(options.clients)))
    for _ in range(4):
        await asyncio.sleep(options.seconds / 4)
        memory.append(server.memory_info().rss / 2**20)
    await asyncio.wait_for(clients, 60)
    return times, memory


def report(times: dict[str, list[float]], memory: list[float], seconds: float) -> bool:
    everything = [ms for kind in times.values() for ms in kind]
    print(f"{'request':20}{'count':>8}{'median':>10}{'99th':>10}{'worst':>10}  (ms)")
    for kind, values in [*sorted(times.items()), ("all", everything)]:
        print(f"{kind:20}{len(values):8}" + "".join(f"{ms:10.1f}" for ms in np.percentile(values, [50, 99, 100])))
    print(f"{len(everything) / seconds:.0f} requests a second")
    print(f"the coordinator's memory after each quarter: {', '.join(f'{mib:.0f}' for mib in memory)} MiB")
    return bool(np.percentile(everything, 99) < LIMIT_MS and memory[-1] - memory[0] < GROWTH_LIMIT_MIB)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", type=int, default=100_000)
    parser.add_argument("--events", type=int, default=1_000_000)
    parser.add_argument("--clients", type=int, default=500)
    parser.add_argument("--pause", type=float, default=1.5, help="a client's mean, in seconds; the dashboard has 1.5")
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--streams", type=int)
    options, token = parser.parse_args(), secrets.token_hex(16)
    with tempfile.TemporaryDirectory(prefix="fusefleet-load-") as folder:
        fill_home(Home(Path(folder)), options.jobs, options.events)
        command = [
            sys.executable,
            "-m",
            "fusefleet.cli",
            "serve",
            "--home",
            folder,
            "--port",
            "0",
            "--log-level",
            "warning",
        ]
        environment = os.environ | {"FUSEFLEET_TOKEN": token}
        with (
            subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server,
            ExitStack() as held,
        ):
            try:
                port = int(re.search(r"127\.0\.0\.1:(\d+)", server.stdout.readline())[1])
                if options.streams is not None:
                    open_streams(held, psutil.Process(server.pid), port, token, options.streams)
                times, memory = asyncio.run(measure(psutil.Process(server.pid), port, token, options))
                with Client(f"http://127.0.0.1:{port}", token) as client:
                    assert client.job(HEAD).state == "queued", "the queue has moved"
            finally:
                server.terminate()
    sys.exit(0 if report(times, memory, options.seconds) else 1)


if __name__ == "__main__":
    main()
