"""Editing a spec, checking it and submitting it, in any order and at any moment."""

import re

import pytest
from playwright.sync_api import expect

from fusefleet.configs.yaml12 import to_yaml
from tests.api.harness import hold_the_queue, service, tiny_spec, until
from tests.checkpoints.models import small, write_model


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    with service(tmp_path_factory.mktemp("new")) as running:
        yield running


@pytest.fixture
def editor(page, visit, server, monkeypatch):
    hold_the_queue(monkeypatch)
    page.refusals.append(422)
    visit("hosts")
    page.evaluate("sessionStorage.clear()")
    visit("new")
    expect(area := page.get_by_label("Spec")).to_have_value(re.compile("name: demo"))
    yield area
    visit("hosts")  # so that no page asks for a job that is deleted
    expect(page.get_by_role("heading", name="Hosts")).to_be_visible()
    for job in server.client.jobs():
        server.client.delete(job.id)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def test_all_mistakes_are_shown_at_once_in_the_order_of_their_lines(page, editor):
    editor.fill("model: {arch: resnet20}\ndata: {path: absent}\ntrain:\n  steps: -5\n\tbatchsize: 64\n")
    expect(page.get_by_role("alert")).to_contain_text("4 mistakes")
    said = [
        "Line 2 .*absent does not exist",
        "Line 4 train.steps",
        "Line 5 .*a tab",
        "Line 5 .*did you mean batch_size",
    ]
    expect(page.get_by_role("alert").get_by_role("listitem")).to_have_text(list(map(re.compile, said)))


def test_the_answer_to_a_check_is_never_shown_beside_another_text(page, editor, checks):
    editor.fill(to_yaml(tiny_spec()))
    press(page, "Check")
    until(lambda: checks.begun)
    with page.expect_event("requestfailed", lambda request: request.url.endswith("/validate")):
        editor.fill(to_yaml(tiny_spec(steps=-5)))
    until(lambda: checks.ended)  # the coordinator gives that check up
    checks.go.set()
    expect(page.get_by_role("alert")).to_contain_text("train.steps")
    editor.fill(to_yaml(tiny_spec()))
    press(page, "Check")
    expect(ready := page.get_by_role("region", name="Ready to train")).to_be_visible()
    editor.press("x")
    assert ready.count() == 0


def test_submit_during_a_check_submits_once(page, editor, checks, server):
    editor.fill(to_yaml(tiny_spec(name="eager")))
    for name in ("Check", "Submit", "Submit", "Check"):
        press(page, name)
    checks.go.set()
    expect(page.get_by_role("heading", level=1)).to_have_text("eager")
    assert [job.name for job in server.client.jobs()] == ["eager"]


def test_a_refusal_reaches_whoever_has_left_the_page(page, visit, editor, checks):
    editor.fill(text := to_yaml(tiny_spec()))
    press(page, "Submit")
    visit("hosts")
    expect(page.get_by_role("heading", name="Hosts")).to_be_visible()
    checks.refusal = "data.path: it holds no images"
    checks.go.set()
    expect(page.locator(".toast")).to_contain_text("not submitted. data.path: it holds no images")
    page.get_by_role("link", name="Back to its spec").click()
    expect(editor).to_have_value(text)
    expect(page.locator(".line.wrong")).to_contain_text("it holds no images")


def test_each_recipe_keeps_its_own_draft(page, editor):
    editor.fill("# mine")
    page.get_by_role("link", name=re.compile("^segmentation")).click()
    expect(editor).to_have_value(re.compile("arch: unet"))
    editor.press("x")
    page.get_by_role("link", name="demo", exact=True).click()
    expect(editor).to_have_value("# mine")
    press(page, "Start over")
    expect(editor).to_have_value(re.compile("name: demo"))
    press(page, "Restore it")
    expect(editor).to_have_value("# mine")


def test_a_clone_gets_a_name_of_its_own_and_no_old_draft_unasked(page, visit, editor, checks, server):
    checks.go.set()
    first, second = (server.client.submit(tiny_spec(name=name)) for name in ("Été", "Été (2)"))
    visit(f"new/clone/{first.id}")
    expect(editor).to_have_value(fresh := re.compile(r"^name: Été \(3\)\n"))
    editor.fill("# abandoned")
    visit(f"new/clone/{second.id}")
    expect(editor).to_have_value(fresh)
    visit(f"new/clone/{first.id}")
    expect(page.get_by_role("button", name="Restore it")).to_be_visible()
    expect(editor).to_have_value(fresh)
    press(page, "Restore it")
    expect(editor).to_have_value("# abandoned")


def test_on_a_phone_the_answer_to_a_check_comes_into_view(page, editor, checks):
    checks.go.set()
    page.set_viewport_size({"width": 360, "height": 640})
    for steps, answer in ((40, page.get_by_role("heading", name="Ready to train")), (-5, page.get_by_role("alert"))):
        editor.fill(to_yaml(tiny_spec(steps=steps)))
        page.get_by_role("button", name="Check").evaluate("button => { scrollTo(0, 0); button.click() }")
        expect(answer).to_be_in_viewport(ratio=1)


def test_an_uploaded_model_file_can_be_picked(page, editor, server, visit, tmp_path):
    server.client.upload("my-net", write_model(tmp_path / "net.safetensors", small()))
    visit("datasets")
    page.get_by_role("link", name="Train it").click()
    expect(editor).to_have_value(re.compile('model:\n  file: "my-net"'))
    editor.fill("model:\n  arch: resnet20\n\n  zero_gamma: true\ndata: {builtin: synthetic}\n")
    page.get_by_label("Use an uploaded model").select_option("my-net")
    expect(editor).to_have_value('model:\n  file: "my-net"\ndata: {builtin: synthetic}\n')
    press(page, "Submit")
    expect(page).to_have_url(re.compile("#/jobs/"))
    assert next(server.client.jobs()).spec["model"]["file"].endswith("/my-net")
