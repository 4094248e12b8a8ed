// Uploads that are under way, or have failed. They go on while the user looks at other views.

import { get, upload } from "../api.js";
import { h, render } from "../dom.js";
import { ago, bytes, plural, sentence } from "../format.js";
import { action, ask, bar, button, problem, select, toast } from "../widgets.js";

// Those in which Windows Explorer writes the names in a zip archive.
const CODE_PAGES = Object.entries({
  cp850: "Western European",
  cp437: "United States",
  cp852: "Central European",
  cp866: "Cyrillic",
  cp737: "Greek",
  cp857: "Turkish",
  cp932: "Japanese",
  gbk: "Simplified Chinese",
  cp950: "Traditional Chinese",
  cp949: "Korean",
});

const uploads = new Map();
export const underWay = h("div.stack.trouble");
export const isUnderWay = (name) => uploads.has(name) && !uploads.get(name).error;
addEventListener("beforeunload", (event) => [...uploads.keys()].some(isUnderWay) && event.preventDefault());

const find = (name) => get("/v1/datasets").then(({ items }) => items.find((one) => one.name === name));

/** It replaces nothing unasked. `source` is {title, body}, and `onChange` is called when the list may have changed. */
export async function startUpload(name, source, onChange) {
  const old = await find(name);
  if (!old) return void send(name, { source, onChange });
  const keeping = old.jobs.length
    ? ` The old files stay on the disk for the ${plural(old.jobs.length, "job")} that used them.`
    : "";
  const question = {
    title: "Replace this data set?",
    text: `There is an upload called ${name} already: ${plural(old.files, "file")}, ${bytes(old.size)}, uploaded ${ago(old.created_at)}. New jobs will get ${source.title} in its place.${keeping}`,
    verb: "Replace",
    dismiss: "Keep the old one",
    danger: true,
  };
  ask(question, () => void send(name, { source, onChange, replaces: old.version }));
}

async function send(name, { source, onChange, replaces, encoding }) {
  const state = { source, onChange, replaces, encoding, sent: 0, controller: new AbortController() };
  const { signal } = state.controller;
  const onProgress = (sent) => {
    state.sent = sent;
    draw();
  };
  uploads.set(name, state);
  draw();
  try {
    const headers = replaces ? { "If-Match": `"${replaces}"` } : { "If-None-Match": "*" };
    await upload(`/v1/datasets/${name}${encoding ? `?encoding=${encoding}` : ""}`, source.body, {
      headers,
      onProgress,
      signal,
    });
    uploads.delete(name);
    toast(`Uploaded ${name}.`);
  } catch (error) {
    if (signal.aborted) return;
    state.error = await explained(error, name, source);
    const link = h("a", { href: "#/datasets" }, "Data sets");
    if (!underWay.isConnected) toast(`${name} was not uploaded. ${sentence(state.error.message)}`, "bad", link);
  } finally {
    draw();
    onChange();
  }
}

async function explained(error, name, { title }) {
  if (error.status === 412)
    return { isTaken: true, message: `somebody else has just changed ${name}, and that was kept` };
  // A browser does not say why a request broke off. If the coordinator answers, the file is the likelier cause.
  if (
    error.status === 0 &&
    (await find(name).then(
      () => true,
      () => false,
    ))
  )
    return { message: `the upload broke off; ${title} may have been changed or moved, or be unreadable` };
  return { message: `${title}: ${error.message}` };
}

async function stop(name) {
  const { controller, replaces, error } = uploads.get(name);
  uploads.delete(name);
  controller.abort();
  draw();
  if (error) return;
  const isAsBefore = (await find(name))?.version === replaces; // the request to stop can cross the answer
  if (isAsBefore) toast(`Stopped the upload of ${name}. Nothing was changed.`);
  else toast(`Stop came too late: ${name} has been ${replaces ? "replaced" : "uploaded"}.`, "bad");
}

function remedy(name, state) {
  const { error, source, onChange, encoding = "" } = state;
  if (error.isTaken)
    return button(
      "Upload it all the same",
      action(() => startUpload(name, source, onChange)),
    );
  const retry = (choice) => choice && send(name, { ...state, encoding: choice });
  return (
    error.message.includes("code page") &&
    select("Language of the Windows that made it", [["", "Choose"], ...CODE_PAGES], encoding, retry)
  );
}

function draw() {
  render(
    underWay,
    [...uploads].map(([name, state]) => {
      const [{ sent, error }, { size }] = [state, state.source.body];
      const text = sent < size ? `${bytes(sent)} of ${bytes(size)}` : "Unpacking";
      return h(
        "div.card.stack.tight",
        { key: name },
        h(
          "div.spread",
          h("strong", name),
          button(
            error ? "Dismiss" : "Stop",
            action(() => stop(name)),
          ),
        ),
        error
          ? [problem(error), h("div.row.trouble", remedy(name, state))]
          : h("div.progress", bar(sent < size ? sent / size : null, `Uploading ${name}`), text),
      );
    }),
  );
}
