// A new job: from a recipe, another job or an upload, and then edited.

import { get, request } from "../api.js";
import { h, render } from "../dom.js";
import { keepDraft, listDrafts, readDraft } from "../drafts.js";
import { createEditor } from "../editor.js";
import { sentence } from "../format.js";
import { busy, button, card, heading, problem, prose, select, toast } from "../widgets.js";
import { description, mistakes } from "./verdict.js";

const FIRST_ORIGIN = "recipe/demo"; // it needs no data of the user's
const LINT_MS = 600;
const YAML = { "Content-Type": "application/yaml" };

const forModel = (name, data) => `name: "${name}"
model:
  file: "${name}"
data:
  ${data ? `path: "${data}"` : "builtin: synthetic   # in its place, give the path of your data"}
train:
  epochs: 10
  batch_size: 32
`;

// A spec's `model` key, and all the lines that belong to it.
const MODEL_SECTION = /^model *:.*(\n(\s*\n)*[ \t].*)*/m;

function withModel(text, name) {
  const section = `model:\n  file: "${name}"`;
  return MODEL_SECTION.test(text) ? text.replace(MODEL_SECTION, section) : `${section}\n${text}`;
}

// A submission goes on while the user looks at other views. These are the ones under way, by their origins.
const submissions = new Map();
addEventListener("beforeunload", (event) => submissions.size && event.preventDefault());

/** `origin` is `recipe/NAME`, `clone/JOB`, `data/UPLOAD` or `model/UPLOAD`. */
export function submitView(root, signal, origin = FIRST_ORIGIN) {
  const [kind, subject] = origin.split("/");
  const [recipeList, draftList] = [h("nav.recipes", { "aria-label": "Recipes" }), h("p.small.muted.trouble")];
  const [status, offer, verdict] = [h("div.trouble"), h("div.trouble"), h("div.stack", { "aria-live": "polite" })];
  const editor = createEditor("Spec", edited);
  const title = kind === "clone" ? `clone of ${subject.slice(0, 4)}` : subject;
  let [original, timer, checking] = ["", 0, new AbortController()];
  editor.element.onkeydown = (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) submit();
  };
  const picker = h("div.trouble");
  const buttons = h(
    "div.row",
    button("Submit", submit, { class: "primary" }),
    button("Check", check),
    h("span.muted.small.grow", "Ctrl+Enter submits"),
    button("Start over", () => replaceText(original)),
  );
  const form = h("div.workbench", { hidden: true }, h("div.stack", offer, picker, editor.element, buttons), verdict);
  root.append(heading(kind === "clone" ? "Clone a job" : "New job"), recipeList, draftList, status, form);
  signal.addEventListener("abort", stopChecking);
  start().catch((error) => signal.aborted || render(status, problem(error)));

  async function start() {
    const recipes = await get("/v1/dashboard/recipes", signal);
    render(
      recipeList,
      recipes.map(({ name, summary }) => {
        const attributes = { href: `#/new/recipe/${name}`, "aria-current": origin === `recipe/${name}` && "true" };
        return h("a", attributes, h("strong", name), h("span.muted.small", prose(summary)));
      }),
    );
    const others = listDrafts().filter(([own]) => own !== origin);
    const links = others.map(([own, draft], n) => [
      n ? ", " : "Your other drafts: ",
      h("a", { href: `#/new/${own}` }, draft.title),
    ]);
    render(draftList, links);
    const uploads = (await get("/v1/datasets", signal)).items;
    render(status, kind === "data" && busy(`Looking at what ${subject} holds`));
    original = await originalText(kind, subject, recipes, uploads, signal);
    render(status);
    offerModels(uploads.filter((one) => one.is_model));
    const [draft, submission] = [readDraft(origin), submissions.get(origin)];
    // A clone is of the job as it is, so an earlier draft is only offered. One that was sent is what the user is back for.
    const isWanted = draft && (kind !== "clone" || submission || draft.refusal);
    editor.text = isWanted ? draft.text : original;
    form.hidden = false;
    if (draft && !isWanted) offerBack(draft.text);
    if (submission) return follow(submission);
    if (!draft?.refusal) return showHint();
    complain(draft.refusal);
    keepDraft(origin, { ...draft, refusal: null });
  }

  function offerModels(models) {
    const options = [["", "Choose one"], ...models.map(({ name }) => [name, name])];
    const choose = (name) => {
      if (name) replaceText(withModel(editor.text, name));
      offerModels(models); // the text, and not this list, says which model it is
    };
    render(picker, models.length > 0 && select("Use an uploaded model", options, "", choose));
  }

  function offerBack(text) {
    const restore = button("Restore it", () => replaceText(text), { class: "link" });
    render(offer, text !== original && h("p.notice", "You have an earlier draft of this spec. ", restore));
  }

  /** The text that goes is offered back. */
  function replaceText(text) {
    if (editor.isLocked || text === editor.text) return;
    offerBack(editor.text);
    editor.text = text;
    edited();
  }

  function showHint() {
    const text =
      "Mistakes in the spec are marked as you type. Check also opens the data, and shows the layers, the steps and the memory.";
    render(verdict, card("Before you submit", h("p.muted", text)));
  }

  function complain(error) {
    editor.showErrors(error.errors);
    render(verdict, mistakes(error, editor.goTo));
  }

  /** On a narrow screen the verdict lies below the editor. */
  function bringIntoView() {
    const { top, height } = verdict.getBoundingClientRect();
    const isBelow = top > editor.element.getBoundingClientRect().bottom;
    if (isBelow && top + height > innerHeight) buttons.scrollIntoView({ block: "start" });
  }

  /** No answer about an earlier text may be shown beside this one. */
  function stopChecking() {
    clearTimeout(timer);
    checking.abort();
    checking = new AbortController();
  }

  async function inquire(path, then) {
    const { signal } = checking;
    try {
      then(await request("POST", path, { body: editor.text, headers: YAML, signal }));
    } catch (error) {
      if (!signal.aborted) complain(error);
    }
    return !signal.aborted;
  }

  function edited() {
    keepDraft(origin, editor.text !== original && { title, text: editor.text });
    stopChecking();
    if (!verdict.querySelector(".bad")) showHint(); // mistakes stay in sight while they are being mended
    timer = setTimeout(inquire, LINT_MS, "/v1/dashboard/lint", showHint);
  }

  function begin(doing) {
    stopChecking();
    editor.showErrors();
    render(verdict, busy(doing));
    bringIntoView();
  }

  async function check() {
    if (editor.isLocked) return;
    begin("Checking the spec against its data");
    if (await inquire("/v1/jobs/validate", (found) => render(verdict, description(found)))) bringIntoView();
  }

  function submit() {
    if (!editor.isLocked) follow(send(origin, { title, text: editor.text }));
  }

  async function follow(submission) {
    begin("Checking the data, and submitting");
    editor.isLocked = true;
    submission.view = signal;
    const { job, error } = await submission.outcome;
    if (signal.aborted) return;
    if (job) return location.assign(`#/jobs/${job.id}`);
    editor.isLocked = false;
    complain(error);
    bringIntoView();
  }
}

async function originalText(kind, subject, recipes, uploads, signal) {
  if (kind === "clone") return (await get(`/v1/dashboard/jobs/${subject}/spec?clone=true`, signal)).text;
  if (kind === "data") return (await request("GET", `/v1/dashboard/datasets/${subject}/spec`, { signal })).text;
  if (kind === "model") return forModel(subject, uploads.find((one) => !one.is_model)?.name);
  const recipe = recipes.find(({ name }) => name === subject);
  if (!recipe) throw new Error(`there is no recipe ${subject}; choose one above`);
  return recipe.text;
}

/** The submission's `view` is the signal of the view that follows it. If that has been left, a toast tells the outcome. */
function send(origin, { title, text }) {
  const earlier = readDraft(origin);
  // The same text keeps its key, so that sending it again after a lost reply makes no twin.
  const key = (earlier?.text === text && earlier.key) || crypto.getRandomValues(new Uint32Array(4)).join("-");
  keepDraft(origin, { title, text, key });
  const accepted = (job) => {
    keepDraft(origin);
    if (submission.view.aborted) toast(`Submitted ${job.name}.`, null, h("a", { href: `#/jobs/${job.id}` }, "Open it"));
    return { job };
  };
  const refused = (error) => {
    if (submission.view.aborted) {
      keepDraft(origin, { title, text, key, refusal: { message: error.message, errors: error.errors } });
      toast(
        `The job was not submitted. ${sentence(error.message)}`,
        "bad",
        h("a", { href: `#/new/${origin}` }, "Back to its spec"),
      );
    }
    return { error };
  };
  const reply = request("POST", "/v1/jobs", { body: text, headers: { ...YAML, "Idempotency-Key": key } });
  const submission = { outcome: reply.then(accepted, refused).finally(() => submissions.delete(origin)) };
  submissions.set(origin, submission);
  return submission;
}
