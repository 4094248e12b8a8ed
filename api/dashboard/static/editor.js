// A text area for a spec, over a copy of its text that carries the line numbers, the colours and the errors.

import { h, render } from "./dom.js";

/** Each line of YAML as an element. `errors` are {line, message}, with lines from 1. */
export function listing(text, errors = []) {
  return text.split("\n").map((line, place) => {
    const own = errors.filter((error) => error.line === place + 1).map((error) => error.message.replaceAll("`", ""));
    const [, code, comment] = line.match(/^(.*?)((?:^|\s)#.*)?$/s);
    const parts = code
      .split(/((?<![^\s{,])[\w-]+(?=:(?:\s|$)))/)
      .map((part, n) => (n % 2 ? h("span.key", part) : part));
    const complaint = own.length > 0 && h("span.complaint", own.join("; "));
    return h("div.line", { class: complaint && "wrong" }, parts, comment && h("span.comment", comment), complaint);
  });
}

export function createEditor(label, onInput) {
  const copy = h("div.listing", { "aria-hidden": "true" });
  const area = h("textarea", { "aria-label": label, spellcheck: "false", autocapitalize: "off", wrap: "off" });
  const draw = (errors = []) => {
    render(copy, listing(area.value, errors));
    area.ariaInvalid = errors.length ? "true" : null;
    area.scrollTo(0, 0); // it has just grown to fit, and the frame around it does the scrolling
  };
  area.oninput = () => {
    draw();
    onInput();
  };
  return {
    element: h("div.editor", h("div.layers", copy, area)),
    get text() {
      return area.value;
    },
    set text(text) {
      area.value = text;
      draw();
    },
    get isLocked() {
      return area.readOnly;
    },
    set isLocked(isLocked) {
      area.readOnly = isLocked;
    },
    showErrors: draw,
    goTo(line) {
      const end = area.value.split("\n", line).join("\n").length;
      area.focus({ preventScroll: true });
      area.setSelectionRange(end, end);
      copy.children[line - 1]?.scrollIntoView({ block: "nearest", inline: "start" });
    },
  };
}
