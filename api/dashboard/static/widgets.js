// Small pieces that several views share.

import { h, render } from "./dom.js";
import { sentence } from "./format.js";

const TOAST_MS = 6000;

export function setTitle(text) {
  document.title = `${text} · fusefleet`;
}

export function heading(title, ...actions) {
  setTitle(title);
  return h("div.heading", h("h1", title), h("div.row", actions));
}

/** Text in which `backquotes` mark code, as the coordinator's messages have it. */
export function prose(text) {
  return text.split(/`([^`]*)`/).map((part, place) => (place % 2 ? h("code", part) : part));
}

export const card = (title, ...children) => h("section.card", { "aria-label": title }, h("h2", title), children);
export const empty = (title, text, ...more) => h("div.empty", h("h2", title), h("p", prose(text)), more);
export const problem = (error) => h("p.notice.bad", { role: "alert" }, prose(sentence(error.message)));
export const busy = (text) => h("p.busy", { role: "status" }, text);
export const facts = (pairs) =>
  h(
    "dl.facts",
    pairs.map(([name, value]) => h("div", h("dt", name), h("dd", value))),
  );
export const button = (label, onclick, more = {}) => h("button", { type: "button", onclick, ...more }, label);

/** A bar that is `share` full, or that sweeps if that is null. */
export function bar(share, label, kind) {
  const percent = share == null ? null : Math.round(100 * Math.min(share, 1));
  const attributes = { role: "progressbar", "aria-label": label, "aria-valuenow": percent, class: kind };
  return h("div.bar", { ...attributes, style: { "--share": Math.min(share ?? 0, 1) } });
}

/** A column is a name, or a name and a class for its cells. A row is a list of cells, which may have a `key`. */
export function table(label, columns, rows) {
  const [names, classes] = [0, 1].map((part) => columns.map((column) => [column].flat(1)[part]));
  const head = h(
    "tr",
    names.map((name, place) => h("th", { scope: "col", class: classes[place] }, name)),
  );
  const body = rows.map((row) =>
    h(
      "tr",
      row.key === undefined ? {} : { key: row.key },
      row.map((cell, at) => h("td", { class: classes[at] }, cell)),
    ),
  );
  return h("div.scrolls", h("table", { "aria-label": label }, h("thead", head), h("tbody", body)));
}

export const keyed = (key, cells) => Object.assign(cells, { key });

/** `options` are pairs of a value and its text. */
export function select(label, options, chosen, onChoice) {
  const items = options.map(([value, text]) => h("option", { key: value, value, selected: value === chosen }, text));
  const onchange = (event) => onChoice(options[event.target.selectedIndex][0]);
  return h("label.field", label, h("select", { "aria-label": label, onchange }, items));
}

export function toast(text, kind) {
  const note = h("p.toast", { class: kind }, prose(text));
  document.getElementById("toasts").append(note);
  setTimeout(() => note.remove(), kind ? 2 * TOAST_MS : TOAST_MS);
}

/** A handler that runs once at a time, and shows its failure. */
export function action(work) {
  return async ({ currentTarget: control }) => {
    if (control.working) return;
    control.working = control.animate(
      { opacity: [1, 0.4] },
      { duration: 500, iterations: Infinity, direction: "alternate" },
    );
    try {
      await work();
    } catch (error) {
      toast(sentence(error.message), "bad");
    } finally {
      control.working = control.working.cancel();
    }
  };
}

/** A modal dialog. Escape closes it, and the focus goes back to where it was. */
export function dialog(title, content) {
  const element = h("dialog", { "aria-label": title, onclose: () => element.remove() }, h("h2", title), content);
  document.body.append(element);
  element.showModal();
  return element;
}

/** Asks before it does `work`, which gets the form's values. A failure is shown in the dialog, which stays open. */
export function ask({ title, text, fields, verb, danger, dismiss = "Back" }, work) {
  const trouble = h("div");
  const submit = h("button", { class: danger ? "danger" : "primary" }, verb);
  const onsubmit = async (event) => {
    event.preventDefault();
    if (submit.ariaDisabled) return;
    submit.ariaDisabled = "true";
    try {
      await work(Object.fromEntries(new FormData(event.target)));
      element.close();
    } catch (error) {
      render(trouble, problem(error));
    }
    submit.ariaDisabled = null;
  };
  const buttons = h(
    "div.row.end",
    button(dismiss, () => element.close()),
    submit,
  );
  const element = dialog(title, h("form.stack", { onsubmit }, h("p", text), fields, trouble, buttons));
}

/** Takes a file that is dropped on it, or chosen by mouse or keyboard. */
export function dropZone(title, hint, accept, onFile) {
  const take = ([file]) => file && onFile(file);
  const onchange = ({ target }) => {
    take(target.files);
    target.value = ""; // so that the same file can be chosen again
  };
  const over = (isOver) => (event) => {
    event.preventDefault();
    zone.classList.toggle("over", isOver);
    if (event.type === "drop") take(event.dataTransfer.files);
  };
  const zone = h(
    "label.drop",
    { ondragover: over(true), ondragleave: over(false), ondrop: over(false) },
    h("input.unseen", { type: "file", accept, onchange }),
    h("strong", title),
    h("span.muted", hint),
  );
  return zone;
}
