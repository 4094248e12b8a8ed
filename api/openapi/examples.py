"""An example of each body, parameter and reply."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any

from pydantic_core import to_jsonable_python

from fusefleet.api.models import Facts, Host, Layer
from fusefleet.configs.replies import AuditEntry, Checkpoint, Dataset, Job, Rank, State, Sweep, Token, User
from fusefleet.configs.spec import validate_spec
from fusefleet.configs.tasks import METRICS

_ID, _SHA256, _NOW = "5f2c9a1be7d0", "9c1f" * 16, datetime(2027, 1, 15, 8, 0, tzinfo=UTC)
_VERSION = _SHA256[:16]

SPEC = {
    "name": "first",
    "model": {"arch": "resnet20"},
    "data": {"builtin": "fashion-mnist-sample"},
    "train": {"epochs": 4, "batch_size": 64},
}
SWEEP = SPEC | {"sweep": {"parameters": {"train.optimizer.lr": {"log_uniform": [0.001, 1]}}, "trials": 12}}
BODIES: dict[str, Any] = {
    "create_user": {"name": "ada", "role": "member"},
    "create_token": {"name": "laptop", "days": 90},
}
BODIES |= {f"share_{kind}": {"users": ["ada"]} for kind in ("job", "sweep", "dataset")}
CHANGES = {"train": {"epochs": 20, "optimizer": {"lr": 0.01}}}
PARAMETERS = {  # by name, or by route and name
    **{"sweep_id": _ID, "token_id": _ID, "user_name": "ada", "user": "ada"},
    **{"get_dataset_sharing.name": "photos", "share_dataset.name": "photos"},
    **{"job_id": _ID, "name": "best", "cursor": 120, "limit": 100, "after": 0},
    **{"upload_dataset.name": "photos", "get_dataset.name": "photos", "delete_dataset.name": "photos"},
    **{
        "upload_dataset.if-none-match": "*",
        "download_checkpoint.if-match": f'"{_SHA256}"',
        "if-match": f'"{_VERSION}"',
    },
    **{"state": ["running"], "rank": 0, "follow": False, "offset": 0, "checkpoint": "best", "top": 3},
    **{"tta": True, "features": False, "explain": False},
    **{"encoding": "cp850", "path": "boot.png", "download_checkpoint.format": "hdf5", "download_metrics.format": "csv"},
    **{"idempotency-key": "nightly-2027-01-15", "last-event-id": 6, "if-none-match": f'"{_SHA256}"'},
}


def _plain(reply: Any, **changes: Any) -> dict[str, Any]:
    return to_jsonable_python(replace(reply, **changes) if changes else reply)


def _page(*items: dict[str, Any]) -> dict[str, Any]:
    return {"items": list(items), "next": None}


def replies() -> dict[str, tuple[str, Any]]:
    """For each route, what its reply is, and an example where that is JSON or text."""
    spec = validate_spec(SPEC).model_dump(mode="json", exclude_none=True)
    queued = Job(id=_ID, name="first", spec=spec, total_steps=376, queue_position=1, created_at=_NOW)
    progress: dict[str, Any] = {"state": State.RUNNING, "step": 120, "seconds_left": 21.5, "queue_position": None}
    progress |= {"metrics": {"epoch": 2.0, "loss": 0.58, "lr": 0.08, "images_per_s": 760.0, "accuracy": 0.74}}
    progress |= {"seconds_trained": 7.4}
    progress |= {"started_at": _NOW + timedelta(seconds=1), "ranks": [Rank(rank=0, host="node1", pid=4711)]}
    running = replace(queued, **progress)
    layer = Layer(name="conv1", op="conv", shape=[16, 28, 28], parameters=144, fusions=["update"], fused_into=[])
    facts = Facts.model_validate(
        {"spec": spec, "input_shape": [1, 28, 28], "classes": 10, "train_samples": 6000, "val_samples": 1000}
        | {"parameters": 272186, "layers": [layer], "notes": [], "steps_per_epoch": 94, "total_steps": 376}
        | {"ranks": 1, "threads": 8, "memory_bytes": 400 << 20}
    )
    use = {"cores": 8, "cores_in_use": 8, "memory_bytes": 30 << 30, "memory_in_use": 400 << 20}
    host = Host(name="node1", launchers=["mpirun"], jobs=[_ID], error=None, **use)
    checkpoint = Checkpoint(name="step-94", step=94, size=2316512, sha256=_SHA256)
    dataset = _plain(
        Dataset(name="photos", version=_VERSION, size=47_286_322, files=397, sha256=_SHA256, created_at=_NOW)
    )
    step = {"seq": 14, "time": 1800000012.5, "type": "step", "step": 120, "epoch": 2, "loss": 0.58, "lr": 0.08}
    step |= {"images_per_s": 760.0, "comm_wait_s": 0.0}
    blowup = {"seq": 15, "time": 1800000012.6, "type": "blowup", "step": 121, "rank": 0, "layer": "fc"}
    blowup |= {"phase": "forward", "tensor": "fc.output", "kind": "inf", "count": 3, "action": "skip"}
    mixed_up = {"label": "Shirt", "predicted": "Coat"}
    evaluation = {"step": 94, "classes": [{"name": "Coat", "index": 0, "count": 9, "precision": 0.9, "recall": 1.0}]}
    evaluation |= {"confusion_matrix": [[9, 0], [1, 0]], "confusions": [mixed_up | {"count": 1}]}
    evaluation |= {"worst": [mixed_up | {"sample": "val/Shirt/17.png", "loss": 2.3, "probability": 0.9}]}
    table = "step,epoch,time,loss,lr,images_per_s,comm_wait_s,val_loss," + ",".join(METRICS) + "\r\n"
    trial = {"trial": 0, "job": _ID, "state": "succeeded", "steps": 376, "score": 0.87, "train.optimizer.lr": 0.05}
    best = trial | {"spread": None, "jobs": [_ID]}
    sweep = Sweep(
        id=_ID,
        name="first",
        owner="ada",
        state=State.RUNNING,
        spec=SWEEP,
        metric="accuracy",
        total_trials=12,
        trials=[trial],
        failures={},
        best=best,
        created_at=_NOW,
    )
    user, secret = _plain(User(name="ada", role="member", created_at=_NOW)), {"token": "ff_" + "x" * 43}
    token = _plain(Token(id=_ID, user="ada", name="laptop", created_at=_NOW, expires_at=_NOW + timedelta(days=90)))
    entry = AuditEntry(time=_NOW, user="ada", action="share_job", subject=_ID, detail="with grace")
    sharing = {"users": ["ada"]}
    return {
        **{f"{verb}_sweep": ("The sweep.", _plain(sweep)) for verb in ("submit", "get", "pause", "resume", "cancel")},
        "list_sweeps": ("A page of sweeps.", _page(_plain(sweep))),
        **dict.fromkeys(("delete_sweep", "delete_user", "revoke_token", "revoke_this_token"), ("It is gone.", None)),
        **{f"share_{kind}": ("Who may now read it.", sharing) for kind in ("job", "sweep", "dataset")},
        **{f"get_{kind}_sharing": ("Who may read it.", sharing) for kind in ("job", "sweep", "dataset")},
        "get_me": ("The user.", user),
        "create_user": ("The user, and a first token.", user | secret),
        "list_users": ("All the users.", _page(user)),
        "create_token": ("The token, with its secret.", token | secret),
        "list_tokens": ("All of the user's tokens.", _page(token)),
        "list_audit": ("A page of the log.", _page(_plain(entry))),
        "submit_job": ("The job, which is queued.", _plain(queued)),
        "validate_job": ("What the job would be. The example shows only its first layer.", _plain(facts)),
        "list_jobs": ("A page of jobs.", _page(_plain(running))),
        "get_job": ("The job.", _plain(running)),
        "delete_job": ("It is gone.", None),
        "pause_job": ("The job, which may have yet to stop.", _plain(running, stopping="pause")),
        "cancel_job": ("The job, which may have yet to stop.", _plain(running, stopping="cancel")),
        "resume_job": ("The job, which is queued again.", _plain(queued, step=120)),
        "list_hosts": ("All the hosts.", _page(_plain(host))),
        "list_events": ("A page of events, or a stream of them.", _page(step)),
        "list_blowups": ("A page of blow-ups.", _page(blowup)),
        "get_logs": ("The log.", "rank 0 of 1\n"),
        "download_metrics": ("The table or file.", table + "120,2,1800000012.5,0.58,0.08,760.0,0.0,,,,,\r\n"),
        "list_checkpoints": ("All that are kept.", _page(_plain(checkpoint))),
        "download_checkpoint": ("The file.", None),
        "get_evaluation": ("Its evaluation.", evaluation),
        "predict": ("The prediction.", {"path": "boot.png", "label": "Ankle boot", "scores": {"Ankle boot": 0.97}}),
        "upload_dataset": ("It is stored, under a new name.", dataset),
        "list_datasets": ("All the uploads.", _page(dataset) | {"max_bytes": 50 << 30}),
        "get_dataset": ("The upload.", dataset),
        "delete_dataset": ("It is gone.", None),
        "get_health": ("It is alive.", {"status": "ok"}),
        "get_metrics": ("The figures.", '# TYPE fusefleet_jobs gauge\nfusefleet_jobs{state="running"} 1.0\n'),
        "get_spec_schema": ("The schema.", {"title": "fusefleet job spec", "required": ["model", "data"]}),
    }
