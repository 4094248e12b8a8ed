"""The figures of `GET /metrics`. No label takes a user's text, and only running jobs have series of their own."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.metadata import version

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from fusefleet.api.scheduling.scheduler import Scheduler
from fusefleet.api.storage.home import Home
from fusefleet.api.storage.record import Record
from fusefleet.api.storage.store import Store
from fusefleet.api.users.access import Access
from fusefleet.api.users.accounts import Principal
from fusefleet.configs.replies import State

_BUCKETS = (0.005, 0.025, 0.1, 0.2, 1, 5, 30)
_OF_A_JOB: dict[str, tuple[str, Callable[[Record], float | None]]] = {
    "step": ("The step that it has reached.", lambda record: record.job.step),
    "total_steps": ("The step at which it will end.", lambda record: record.job.total_steps),
    "remaining_seconds": ("At its pace since it last started.", lambda record: record.job.seconds_left),
    "loss": ("Of its last logged step.", lambda record: record.job.metrics.get("loss")),
    "accuracy": ("Of its last evaluation.", lambda record: record.job.metrics.get("accuracy")),
    "images_per_second": ("Of its last logged step.", lambda record: record.job.metrics.get("images_per_s")),
    "restarts": ("Of its fleet, after crashes.", lambda record: record.job.restarts),
    "blowups": ("Steps with a NaN or Inf.", lambda record: len(record.blowups)),
}
_OF_A_HOST = {
    "cores": ("The cores that jobs may have.", "cores"),
    "used_cores": ("The cores that jobs hold.", "cores_in_use"),
    "memory_bytes": ("The memory that jobs may have.", "memory_bytes"),
    "used_memory_bytes": ("The memory that jobs hold, by their estimates.", "memory_in_use"),
}


@dataclass(frozen=True)
class _Figures(Collector):
    metrics: list[Metric]

    def collect(self) -> list[Metric]:
        return self.metrics


class PrometheusMetrics:
    def __init__(self, home: Home, store: Store, scheduler: Scheduler, access: Access) -> None:
        self._access = access
        self._home, self._store, self._scheduler, self._version = home, store, scheduler, version("fusefleet")
        self._registry = registry = CollectorRegistry()  # not the global one: a process may have several coordinators
        ProcessCollector(registry=registry)
        self._requests = Counter("fusefleet_http_requests", "Replies begun.", ["route", "status"], registry=registry)
        self._seconds = Histogram(
            "fusefleet_http_response_seconds", "Until a reply begins.", ["route"], buckets=_BUCKETS, registry=registry
        )

    def observe(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)

    def text(self, who: Principal) -> bytes:
        """The metrics in Prometheus's text format, covering only the jobs that `who` can see."""
        return generate_latest(_Figures(list(self._gauges(who)))) + generate_latest(self._registry)

    def _gauges(self, who: Principal) -> Iterator[Metric]:
        counts, hosts = self._store.counts(who.viewer), self._scheduler.hosts()
        seen = (record for record in self._store.launched() if self._access.sees_job(who, record.job))
        running = [record for record in seen if record.job.state is State.RUNNING]
        yield _gauge("build_info", "The release.", "version", {self._version: 1})
        yield _gauge("jobs", "Stored jobs.", "state", {state.value: counts.get(state, 0) for state in State})
        yield GaugeMetricFamily("fusefleet_home_free_bytes", "Room on the home's disk.", self._home.free_bytes())
        for name, (meaning, read) in _OF_A_JOB.items():  # Prometheus itself uses the label `job`
            yield _gauge(f"job_{name}", meaning, "job_id", {record.job.id: read(record) for record in running})
        for name, (meaning, field) in _OF_A_HOST.items():
            yield _gauge(f"host_{name}", meaning, "host", {host.name: getattr(host, field) for host in hosts})
        yield _gauge("host_up", "0 if it did not answer.", "host", {host.name: host.error is None for host in hosts})


def _gauge(name: str, meaning: str, label: str, values: dict[str, float | None]) -> Metric:
    family = GaugeMetricFamily(f"fusefleet_{name}", meaning, labels=[label])
    for key, value in values.items():
        if value is not None:
            family.add_metric([key], value)
    return family
