"""Links, sessions and tickets, and the dashboard's files."""

import time
from types import SimpleNamespace

import httpx
import pytest
from playwright.sync_api import expect

from fusefleet.api.dashboard import job_list, pictures, routes, sessions
from fusefleet.api.dashboard.sessions import Sessions
from fusefleet.api.routes import worker
from tests.api.harness import TOKEN, environment, problem, read_until, serve_command, service


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its requests come without the root path, as from a proxy that strips it."""
    with service(tmp_path_factory.mktemp("sign-in"), root_path="/tools/ff") as running:
        yield running


def bearer(secret):
    return {"Authorization": f"Bearer {secret}" if secret else ""}


def new_session(server):
    return server.http.post("/v1/dashboard/session").json()["session"]


def test_the_link_that_serve_prints_signs_in_once(page, tmp_path):
    page.refusals += [401, "net::ERR"]
    jobs, options = page.get_by_text("No jobs yet"), {"env": environment(FUSEFLEET_TOKEN=TOKEN)}
    with serve_command(tmp_path, "--root-path", "/tools/ff", terminal=True, **options) as (process, url):
        link = read_until(process, r"Dashboard: (\S+)")[1]
        assert link.startswith(f"{url}/tools/ff/#code=") and TOKEN not in link
        page.goto(link)
        expect(jobs).to_be_visible()
        assert "code" not in page.url
        page.get_by_role("button", name="Sign out").click()
        expect(field := page.get_by_label("paste the token")).to_be_focused()
        page.goto(link)
        expect(page.get_by_role("alert")).to_contain_text("used already")

        page.goto(f"{url}/tools/ff#/hosts")
        field.fill("wrong")
        field.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("not this coordinator's token")
        field.fill(f" {TOKEN} ")
        field.press("Enter")
        expect(page.get_by_role("heading", name="Hosts")).to_be_visible()
        state = page.context.storage_state()
        assert state["cookies"] == [] and TOKEN not in str(state)
        assert all(one.startswith(f"{url}/tools/ff") for one in page.requested)

    expect(banner := page.get_by_text("does not answer")).to_be_visible()
    with service(tmp_path, root_path="/tools/ff", port=httpx.URL(url).port) as again:
        expect(banner).to_be_hidden()
        page.get_by_role("link", name="Jobs").click()
        expect(jobs).to_be_visible()  # the session has outlasted the restart
        again.http.delete("/v1/dashboard/session", headers=bearer(state["origins"][0]["localStorage"][0]["value"]))
        expect(field).to_be_visible()


def test_the_files_are_open_and_carry_a_strict_policy(server):
    for path in ("/", "/tools/ff/", "/assets/main.js", "/tools/ff/assets/vendor/uPlot-LICENSE.txt"):
        response = server.http.get(path, headers=bearer(None))
        policy = response.headers["Content-Security-Policy"]
        assert response.status_code == 200 and "default-src 'none'" in policy and "unsafe" not in policy
        assert server.http.get(path, headers={"If-None-Match": response.headers["ETag"]}).status_code == 304
    problem(server.http.get("/assets/%2e%2e/passes.py"), 404)


def test_the_private_routes_need_a_session_and_are_not_in_the_openapi_document(server):
    private = [
        (*route.methods, route.path)
        for route in (*routes.router.routes, *pictures.router.routes, *job_list.router.routes)
    ]
    for method, path in (*private, ("POST", "/tickets"), ("POST", "/codes"), ("POST", "/session")):
        problem(server.http.request(method, f"/v1/dashboard{path}", headers=bearer("wrong")), 401)
    assert "/v1/dashboard" not in server.http.get("/openapi.json").text


def test_a_session_cannot_outlive_its_sign_out_or_pose_as_a_fleet(server):
    session = bearer(secret := new_session(server))
    assert server.http.get("/v1/jobs", headers=session).status_code == 200
    assert secret not in (server.home / "sessions.json").read_text()
    for path in ("/v1/dashboard/codes", "/v1/dashboard/session"):
        problem(server.http.post(path, headers=session), 401)
    fleet = next(route for route in worker.router.routes if "GET" in route.methods)
    problem(server.http.get(f"/v1{fleet.path}", headers=session), 401)
    server.http.delete("/v1/dashboard/session", headers=session)
    problem(server.http.get("/v1/jobs", headers=session), 401)


def test_a_ticket_is_good_for_one_download_while_its_session_lasts(server):
    def ask(target):
        return server.http.post("/v1/dashboard/tickets", params={"target": target}, headers=session)

    def status(url):
        return server.http.get(url, headers=bearer(None)).status_code

    session = bearer(new_session(server))
    problem(ask("/v1/jobs?limit=1"), 422)
    url = ask("/v1/jobs/x/checkpoints/best?format=onnx").json()["url"]
    assert status(url) == status(f"/tools/ff{url}") == 404  # past the door, to a job that is not there
    others = url.replace("best", "latest"), url.replace("onnx", "text"), url.replace("/x/", "/y/"), url[:-1]
    assert {status(other) for other in others} == {401}
    problem(server.http.get("/v1/jobs", headers=bearer(url.rpartition("=")[2])), 401)
    server.http.delete("/v1/dashboard/session", headers=session)
    assert status(url) == 401


def test_each_pass_expires_and_a_new_token_ends_all_sessions(tmp_path, monkeypatch):
    def after(seconds):
        monkeypatch.setattr(sessions, "time", SimpleNamespace(time=lambda: time.time() + seconds))

    (file := tmp_path / "sessions.json").write_text("[1,")
    held = Sessions(TOKEN, file)
    codes, session = [held.new_code("t"), held.new_code("t")], held.new_session("t")
    ticket = held.new_ticket(session, "t", "/a")
    assert held.ticket_token(ticket, "/a") == "t"
    assert (Sessions(TOKEN, file).token_of(session), Sessions("another", file).token_of(session)) == ("t", None)
    after(sessions.TICKET_S)
    assert (held.ticket_token(ticket, "/a"), held.redeem(codes[0])) == (None, "t")
    after(sessions.CODE_S)
    assert (held.redeem(codes[1]), held.token_of(session)) == (None, "t")
    after(sessions.SESSION_S)
    assert held.token_of(session) is None
