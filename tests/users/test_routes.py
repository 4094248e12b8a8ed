"""Every route, as each role and as a stranger. A new route must get its place in these tables."""

import re

import httpx
import pytest

from fusefleet.api.dashboard import job_list, pictures, routes
from fusefleet.api.routes import worker
from tests.api.harness import service, stopped, tiny_spec

OPEN = {"get_health", "get_spec_schema"}
ADMINS = {"create_user", "list_users", "delete_user", "list_audit"}
# These have no subject in their paths. Anyone may ask, and is told only of their own.
ANYONES = {"list_jobs", "list_sweeps", "list_datasets", "list_hosts", "get_metrics", "get_me", "list_tokens"}
ANYONES |= {"create_token", "revoke_this_token", "revoke_token", "jobs", "lint", "recipes", "who_am_i"}
MEMBERS = {"submit_job", "validate_job", "submit_sweep", "upload_dataset"}
READ_BY_POST = {"predict", "overlay"}
SEARCH = {"parameters": {"seed": {"grid": [1]}}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with service(tmp_path_factory.mktemp("routes"), {"failed_sign_ins": 10_000}) as running:
        yield running


def operations(server):
    """(name, method, path): those of the OpenAPI document, and the dashboard's."""
    paths = server.http.get("/openapi.json").json()["paths"]
    found = [(one["operationId"], verb.upper(), path) for path, verbs in paths.items() for verb, one in verbs.items()]
    private = (route for module in (routes, job_list, pictures) for route in module.router.routes)
    return found + [(route.name, *route.methods, f"/v1/dashboard{route.path}") for route in private]


def test_every_route_answers_each_role_as_it_should(server, new_user):
    owner, other, viewer = new_user(server), new_user(server), new_user(server, "viewer")
    upload = owner.client.upload("own", server.data / "tiny.npz")
    job = stopped(owner.client, owner.client.submit(tiny_spec(steps=2, path="own")))
    sweep = owner.client.wait_for_sweep(owner.client.submit_sweep(tiny_spec(steps=2, sweep=SEARCH)).id)
    subjects = {"job": job.id, "sweep": sweep.id, "dataset": f"{owner.name}~own"}
    missing = {"job": "0" * 12, "sweep": "0" * 12, "dataset": f"{owner.name}~non"}

    def ask(http, method, path, ids=subjects):
        path = path.replace("/datasets/{name}", f"/datasets/{ids['dataset']}").replace("{name}", "best")
        path = re.sub(r"{(job|sweep)_id}", lambda found: ids[found[1]], path)
        body = {"users": []} if path.endswith("sharing") else {}
        return http.request(method, re.sub(r"{\w+}", "nobody", path), json=None if method == "GET" else body)

    everything = operations(server)
    private = [one for one in everything if one[0] not in OPEN | ADMINS | ANYONES | MEMBERS]
    assert {name for name, *_ in everything} >= OPEN | ADMINS | ANYONES | MEMBERS
    assert [name for name, _, path in private if not re.search(r"{(job|sweep)_id}|datasets/{name}", path)] == []
    with httpx.Client(base_url=server.url, trust_env=False) as stranger:
        for name, method, path in everything:
            assert ask(stranger, method, path).status_code == (200 if name in OPEN else 401), name
    for name, method, path in everything:
        if name in ADMINS:
            assert [ask(user.http, method, path).status_code for user in (owner, viewer)] == [403, 403], name
            assert ask(server.http, method, path).status_code not in (401, 403), name
        elif name in MEMBERS:
            assert ask(viewer.http, method, path).status_code == 403, name
            assert ask(other.http, method, path.replace("{name}", "new")).status_code == 422, name
        elif name in ANYONES and name != "revoke_this_token":
            for reply in (ask(user.http, method, path) for user in (other, viewer)):
                assert reply.status_code not in (401, 403), name
                assert not any(subject in reply.text for subject in (*subjects.values(), upload.version)), name

    for name, method, path in private:  # as if it did not exist
        for user in (other, viewer):
            hidden, absent = (ask(user.http, method, path, ids) for ids in (subjects, missing))
            assert hidden.status_code == absent.status_code in (404, *[403] * (user is viewer and method != "GET")), (
                name
            )
            assert re.sub("|".join(subjects.values()), "", hidden.text) == re.sub(
                "|".join(missing.values()), "", absent.text
            )

    for kind, subject in subjects.items():
        owner.client.share(kind, subject, [other.name, viewer.name])
    for name, method, path in private:
        if name == "first_spec":  # it takes seconds
            continue
        replies = [ask(user.http, method, path).status_code for user in (other, viewer)]
        if method == "GET" or name in READ_BY_POST:
            assert replies == [ask(owner.http, method, path).status_code] * 2 and replies[0] in (200, 422), name
        else:
            assert replies == [403, 403], name
    assert owner.client.job(job.id) == job
    for name, method, path in sorted(private, key=lambda one: one[1] == "DELETE"):
        if method != "GET" and name != "resume_job":
            user = server.http if name.startswith("pause") else owner.http
            assert ask(user, method, path).status_code not in (401, 403, 404), name


def test_a_fleets_token_opens_one_launch_of_one_job_and_no_users_token_does(server, new_user):
    owner, other = new_user(server), new_user(server)
    spec = tiny_spec(fleet={"launcher": "external"})
    mine, next_door = owner.client.submit(spec), owner.client.submit(spec)
    claim, release = {"ranks": 1}, server.http.get("/openapi.json").json()["info"]["version"]

    def as_bearer(token, method, path, **options):
        return server.http.request(method, path, headers={"Authorization": f"Bearer {token}"}, **options)

    def claim_with(token, job):
        return as_bearer(token, "POST", f"/v1/worker/{job.id}/claim", json=claim | {"release": release})

    only_mine = owner.client.create_token("cluster", job=mine.id).token
    assert [claim_with(other.token, mine).status_code, claim_with(only_mine, next_door).status_code] == [404, 403]
    assert as_bearer(only_mine, "GET", f"/v1/jobs/{mine.id}").status_code == 403
    assert as_bearer(only_mine, "POST", "/v1/dashboard/session").status_code == 403
    token, _ = claim_with(only_mine, mine).json()["token"], claim_with(owner.token, next_door)
    assert as_bearer(token, "GET", f"/v1/worker/{mine.id}/1/data/tiny.npz").status_code == 200
    (server.data / "another.npz").write_bytes(b"not this job's")
    assert as_bearer(token, "GET", f"/v1/worker/{mine.id}/1/data/another.npz").status_code == 404
    for route in (route for route in worker.router.routes if route.name != "claim"):
        for secret, job, launch in (
            (token, next_door, 1),
            (token, mine, 2),
            (owner.token, mine, 1),
            (only_mine, mine, 1),
        ):
            path = re.sub(
                r"{\w+(:path)?}", "x", route.path.replace("{job_id}", job.id).replace("{launch}", str(launch))
            )
            assert as_bearer(secret, *route.methods, f"/v1{path}").status_code == 401, route.name
    for name, method, path in operations(server):
        path = re.sub(r"{\w+}", mine.id, path)
        assert as_bearer(token, method, path).status_code == (200 if name in OPEN else 401), name
    assert token not in (server.home / "jobs.sqlite-wal").read_text(errors="ignore")
