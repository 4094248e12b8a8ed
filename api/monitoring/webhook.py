"""Posts to the operator's URL when a job or a sweep ends, and when a job blows up. No spec can name a URL."""

import hmac
import html
import json
import logging
import queue
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx

from fusefleet.api.limits import WebhookSpec
from fusefleet.api.storage.record import Record
from fusefleet.api.sweeps.record import SweepRecord
from fusefleet.configs.replies import State

PAUSES_S = (1, 5, 30, 120)  # between attempts
BLOWUP_GAP_S = 600  # a job's further blow-ups within this time are not reported
TIMEOUT_S, DRAIN_S = 10, 3
_MAX_WAITING = 1000
_ENDS = (State.SUCCEEDED, State.FAILED, State.CANCELLED)

log = logging.getLogger(__name__)


class Webhook:
    """It posts from a thread of its own, so a slow receiver holds nothing up."""

    def __init__(self, spec: WebhookSpec | None) -> None:
        self._spec, self._closing = spec, threading.Event()
        self._waiting: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self._blown_up_at: dict[str, float] = {}

    @contextmanager
    def running(self) -> Iterator[None]:
        thread = threading.Thread(target=self._deliver_all, name="webhook", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._closing.set()
            self._waiting.put(None)
            thread.join(DRAIN_S)

    def job_changed(self, before: Record, after: Record) -> None:
        """A sweep's trials are expected to fail and to be cancelled, so only the sweep is reported."""
        job = after.job
        if job.sweep:
            return
        facts = {"id": job.id, "name": job.name, "owner": job.owner, "state": job.state, "step": job.step}
        facts |= {"metrics": job.metrics, "error": job.error and vars(job.error)}
        is_quiet = time.monotonic() - self._blown_up_at.get(job.id, -BLOWUP_GAP_S) >= BLOWUP_GAP_S
        if len(after.blowups) > len(before.blowups) and is_quiet:
            self._blown_up_at[job.id] = time.monotonic()
            self._post("job", "blowup", facts)
        if job.state in _ENDS and job.state != before.job.state:
            self._blown_up_at.pop(job.id, None)
            self._post("job", job.state, facts)

    def sweep_ended(self, sweep: SweepRecord) -> None:
        if sweep.state in _ENDS:
            facts = {"id": sweep.id, "name": sweep.name, "owner": sweep.owner, "state": sweep.state}
            more = {"metric": sweep.metric, "best": sweep.reply().best, "error": sweep.error and vars(sweep.error)}
            self._post("sweep", sweep.state, facts | more)

    def _post(self, kind: str, event: str, facts: dict[str, Any]) -> None:
        if self._spec is None or event not in self._spec.events:
            return
        what = {"blowup": "met a NaN or an Inf", "cancelled": "been cancelled"}.get(event, event)
        text = f"{facts['owner']}'s {kind} {facts['name']} ({facts['id']}) has {what}"
        text += f": {facts['error']['message'][:500]}" if facts["error"] else ""
        # Chat servers show `text`. In a user's words, `<...>` would be a link or a command, and `@all` a mention.
        text = html.escape(text, quote=False).replace("@", "@\u200b").replace("](", "]\u200b(")
        if self._waiting.qsize() < _MAX_WAITING:
            self._waiting.put({"event": f"{kind}.{event}", "text": text, kind: facts})
        else:
            log.warning("the webhook is too far behind, so %s.%s of %s is dropped", kind, event, facts["id"])

    def _deliver_all(self) -> None:
        while (message := self._waiting.get()) and self._spec:
            body, headers = json.dumps(message).encode(), {"Content-Type": "application/json"}
            if secret := self._spec.secret:
                headers["Fusefleet-Signature"] = f"sha256={hmac.digest(secret.encode(), body, 'sha256').hex()}"
            for pause in (*PAUSES_S, None):
                try:
                    status = httpx.post(
                        str(self._spec.url), content=body, headers=headers, timeout=TIMEOUT_S
                    ).status_code
                    trouble, is_final = None if status < 300 else f"status {status}", status < 500 and status != 429
                except httpx.HTTPError as error:
                    trouble, is_final = type(error).__name__, False  # its text could quote the URL, which is a secret
                if is_final or pause is None or self._closing.wait(pause):
                    break
            if trouble:
                log.warning("the webhook did not take %s: %s", message["event"], trouble)
