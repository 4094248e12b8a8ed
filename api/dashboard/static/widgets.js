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

/** Bad news stays until it is dismissed, since it may come while the user is away. `link` leads to more. */
export function toast(text, kind, link) {
  const dismiss = () => note.remove();
  const controls = [link, kind && button("Dismiss", dismiss, { class: "link" })].filter(Boolean);
  const note = h("div.toast", { class: kind }, h("p", prose(text)), h("div.row.trouble", controls));
  link?.addEventListener("click", dismiss);
  document.getElementById("toasts").append(note);
  if (!kind) setTimeout(dismiss, TOAST_MS);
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

/**
 * Asks before it does `work`, which gets the form's values and a signal that aborts when the dialog is closed.
 * A failure is shown in the dialog, which stays open. `doing` is shown meanwhile.
 */
export function ask({ title, text, fields, verb, danger, doing, dismiss = "Back" }, work) {
  const [trouble, closing] = [h("div.trouble"), new AbortController()];
  const submit = h("button", { class: danger ? "danger" : "primary" }, verb);
  const onsubmit = async (event) => {
    event.preventDefault();
    if (submit.ariaDisabled) return;
    submit.ariaDisabled = "true";
    render(trouble, doing && busy(doing));
    try {
      await work(Object.fromEntries(new FormData(event.target)), closing.signal);
      element.close();
    } catch (error) {
      if (element.open) render(trouble, problem(error));
      else if (error.name !== "AbortError") toast(sentence(error.message), "bad");
    }
    submit.ariaDisabled = null;
  };
  const buttons = h(
    "div.row.end",
    button(dismiss, () => element.close()),
    submit,
  );
  const element = dialog(title, h("form.stack", { onsubmit }, h("p", text), fields, trouble, buttons));
  element.addEventListener("close", () => closing.abort());
}

/** Takes a file that is dropped on it, or chosen by mouse or keyboard. `onFolder` gets a dropped folder's entry. */
export function dropZone({ title, hint, accept }, onFile, onFolder) {
  const take = ([file]) => file && onFile(file);
  const onchange = ({ target }) => {
    take(target.files);
    target.value = ""; // so that the same file can be chosen again
  };
  const over = (isOver) => (event) => {
    event.preventDefault();
    zone.classList.toggle("over", isOver);
    if (event.type !== "drop") return;
    const { files, items } = event.dataTransfer;
    const entry = [...items].find(({ kind }) => kind === "file")?.webkitGetAsEntry();
    if (files.length > 1) toast(`Drop one at a time${onFolder ? ", or the folder that holds them all" : ""}.`, "bad");
    else if (!entry?.isDirectory) take(files);
    else if (onFolder) onFolder(entry);
    else toast(`${entry.name} is a folder. Drop one of its files.`, "bad");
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
