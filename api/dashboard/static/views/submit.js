// A new job: from a recipe, another job or an upload, and then edited.

import { get, request } from "../api.js";
import { h, render } from "../dom.js";
import { createEditor } from "../editor.js";
import { bytes, count, plural, sentence } from "../format.js";
import { busy, button, card, facts, heading, problem, prose, table } from "../widgets.js";

const DRAFT = "fusefleet.draft";
const FIRST_RECIPE = "demo"; // it needs no data of the user's
const LINT_MS = 600;

const forUpload = (name) => `name: "${name}"
model:
  arch: resnet18
  # weights: hf:timm/resnet18.a1_in1k   # start from ImageNet, if you have few images
data:
  path: "${name}"
  augment: [flip]
train:
  epochs: 10
  batch_size: 32
`;

/** `origin` is `recipe/NAME`, `clone/JOB`, `data/UPLOAD` or nothing. */
export function submitView(root, signal, origin = "") {
  const [kind, subject] = origin.split("/");
  const [recipeList, verdict] = [
    h("nav.recipes", { "aria-label": "Recipes" }),
    h("div.stack", { "aria-live": "polite" }),
  ];
  const editor = createEditor("Spec", edited);
  let [timer, key, isWorking] = [0, "", false];
  const check = () =>
    send("/v1/jobs/validate", "Checking the spec against its data", (found) => render(verdict, description(found)));
  const submit = () =>
    send("/v1/jobs", "Checking the data, and submitting", (job) => {
      sessionStorage.removeItem(DRAFT);
      if (!signal.aborted) location.hash = `#/jobs/${job.id}`;
    });
  editor.element.onkeydown = (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) submit();
  };
  const startOver = () => {
    sessionStorage.removeItem(DRAFT);
    key = "";
    begin();
  };
  const begin = () => start().catch((error) => signal.aborted || root.append(problem(error)));
  const buttons = h(
    "div.row",
    button("Submit", submit, { class: "primary" }),
    button("Check", check),
    h("span.muted.small.grow", "Ctrl+Enter submits"),
    button("Start over", startOver),
  );
  const form = h("div.workbench", { hidden: true }, h("div.stack", editor.element, buttons), verdict);
  root.append(heading(kind === "clone" ? "Clone a job" : "New job"), recipeList, form);
  signal.addEventListener("abort", () => clearTimeout(timer));
  begin();

  async function start() {
    const recipes = await get("/v1/dashboard/recipes", signal);
    const draft = JSON.parse(sessionStorage.getItem(DRAFT));
    const recipe = origin
      ? recipes.find(({ name }) => kind === "recipe" && name === subject)
      : recipes.find(({ name }) => name === FIRST_RECIPE);
    const hasDraft = draft !== null && (!origin || draft.origin === origin);
    render(
      recipeList,
      recipes.map((one) => {
        const attributes = {
          href: `#/new/recipe/${one.name}`,
          "aria-current": one === recipe && (origin || !hasDraft) && "true",
        };
        return h("a", attributes, h("strong", one.name), h("span.muted.small", prose(one.summary)));
      }),
    );
    if (hasDraft) editor.text = draft.text;
    else if (kind === "clone") editor.text = (await get(`/v1/dashboard/jobs/${subject}/spec`, signal)).text;
    else if (kind === "data") editor.text = forUpload(subject);
    else if (recipe) editor.text = recipe.text;
    else throw new Error(`there is no recipe ${subject}; choose one above`);
    form.hidden = false;
    showHint();
  }

  function showHint() {
    const text =
      "Mistakes in the spec are marked as you type. Check also opens the data, and shows the layers, the steps and the memory.";
    render(verdict, card("Before you submit", h("p.muted", text)));
  }

  function edited() {
    const { text } = editor;
    key = "";
    sessionStorage.setItem(DRAFT, JSON.stringify({ origin, text }));
    clearTimeout(timer);
    timer = setTimeout(async () => {
      const error = await request("POST", "/v1/dashboard/lint", { body: text, signal }).catch((caught) => caught);
      if (signal.aborted || isWorking || text !== editor.text) return;
      if (error) complain(error);
      else showHint();
    }, LINT_MS);
  }

  async function send(path, doing, then) {
    if (isWorking) return;
    clearTimeout(timer);
    isWorking = true;
    key ||= crypto.getRandomValues(new Uint32Array(4)).join("-"); // so that sending it again after a lost reply makes no twin
    editor.showErrors();
    render(verdict, busy(doing));
    try {
      then(
        await request("POST", path, {
          body: editor.text,
          headers: { "Content-Type": "application/yaml", "Idempotency-Key": key },
        }),
      );
    } catch (error) {
      complain(error);
    }
    isWorking = false;
  }

  function complain(error) {
    editor.showErrors(error.errors);
    const items = error.errors.map(({ path, line, message }) =>
      h(
        "li",
        line && button(`Line ${line}`, () => editor.goTo(line), { class: "link" }),
        " ",
        path && [h("code", path), ": "],
        prose(message),
      ),
    );
    const list = h("div.notice.bad", { role: "alert" }, h("strong", plural(items.length, "mistake")), h("ul", items));
    render(verdict, items.length ? list : problem(error));
  }
}

function description(found) {
  const rows = found.layers.map(({ name, op, shape, parameters, fusions, fused_into }) => {
    const fused = fused_into.length
      ? `inside ${fused_into.join(", ")}`
      : fusions.length > 0 && `with ${fusions.join(", ")}`;
    return [name, [op, fused && h("div.muted.small", fused)], shape.join("×"), count(parameters)];
  });
  return card(
    "Ready to train",
    h(
      "div.stack",
      facts([
        ["Samples", `${count(found.train_samples)} + ${count(found.val_samples)} to validate`],
        ["Input", `${found.input_shape.join("×")}, ${count(found.classes)} classes`],
        ["Parameters", count(found.parameters)],
        ["Steps", `${count(found.total_steps)}, ${count(found.steps_per_epoch)} an epoch`],
        [
          "Fleet",
          found.ranks ? `${plural(found.ranks, "rank")} of ${plural(found.threads, "thread")}` : "decided at its start",
        ],
        ["Memory", found.memory_bytes ? `about ${bytes(found.memory_bytes)}` : "–"],
      ]),
      found.notes.map((note) => h("p.notice", prose(sentence(note)))),
      h("div.short", table("Layers", ["Layer", "Op", "Output", ["Parameters", "number"]], rows)),
    ),
  );
}
