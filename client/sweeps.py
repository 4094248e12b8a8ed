"""The client's methods for sweeps."""

from collections.abc import Iterator

from fusefleet.client.connection import Connection, Document, key_header, segment, wait_until_stopped
from fusefleet.client.parsing import from_reply
from fusefleet.configs.replies import Sweep


class SweepCalls(Connection):
    def submit_sweep(self, spec: Document, *, idempotency_key: str | None = None) -> Sweep:
        """Start the search that a spec's `sweep` section describes. The arguments are those of `submit`."""
        return from_reply(Sweep, self._ask("POST", "/v1/sweeps", **self._with(spec, key_header(idempotency_key))))

    def sweeps(self) -> Iterator[Sweep]:
        """Newest first."""
        return self._listed(Sweep, "/v1/sweeps")

    def sweep(self, sweep_id: str) -> Sweep:
        return from_reply(Sweep, self._ask("GET", _route(sweep_id)))

    def pause_sweep(self, sweep_id: str) -> Sweep:
        return from_reply(Sweep, self._ask("POST", f"{_route(sweep_id)}/pause"))

    def cancel_sweep(self, sweep_id: str) -> Sweep:
        return from_reply(Sweep, self._ask("POST", f"{_route(sweep_id)}/cancel"))

    def resume_sweep(self, sweep_id: str) -> Sweep:
        return from_reply(Sweep, self._ask("POST", f"{_route(sweep_id)}/resume"))

    def delete_sweep(self, sweep_id: str) -> None:
        """Forget a stopped sweep, and delete its trials' jobs."""
        self._delete(_route(sweep_id))

    def wait_for_sweep(self, sweep_id: str, *, timeout: float | None = None) -> Sweep:
        """The sweep once it has stopped, well or badly. Raises `TimeoutError` after `timeout` seconds."""
        return wait_until_stopped(lambda: self.sweep(sweep_id), f"sweep {sweep_id}", timeout)


def _route(sweep_id: str) -> str:
    return f"/v1/sweeps/{segment(sweep_id)}"
