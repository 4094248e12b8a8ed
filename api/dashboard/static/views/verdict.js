// What the coordinator says of a spec: its mistakes, or the job that it would be.

import { h } from "../dom.js";
import { bytes, count, plural, sentence } from "../format.js";
import { button, card, facts, problem, prose, table } from "../widgets.js";

/** `goTo` gets the line of the mistake that is chosen. */
export function mistakes({ errors, message }, goTo) {
  if (!errors.length) return problem({ message });
  const items = errors
    .toSorted((a, b) => a.line - b.line)
    .map(({ path, line, message }) =>
      h(
        "li",
        line && button(`Line ${line}`, () => goTo(line), { class: "link" }),
        " ",
        path && [h("code", path), ": "],
        prose(message),
      ),
    );
  const title = `${/^and \d+ more$/m.test(message) ? "Over " : ""}${plural(items.length, "mistake")}`;
  return h("div.notice.bad", { role: "alert" }, h("strong", title), h("ul", items));
}

export function description(found) {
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
      findings(found.spec.data),
      found.notes.map((note) => h("p.notice", prose(sentence(note)))),
      h("div.short", table("Layers", ["Layer", "Op", "Output", ["Parameters", "number"]], rows)),
    ),
  );
}

/** The keys that the spec left to be found from the data. */
function findings(data) {
  const rows = Object.keys(data.found ?? {}).map((key) => [h("code", key), h("span.breaks", text(data[key]))]);
  return rows.length > 0 && h("div.short", table("Found in the data", ["Key", "Found in the data"], rows));
}

/** On one line, much as a spec would have it. */
function text(value) {
  if (Array.isArray(value)) return `[${value.map(text).join(", ")}]`;
  if (value === null || typeof value !== "object") return value;
  const pairs = Object.entries(value).map(([key, item]) => `${key}: ${text(item)}`);
  return `{${pairs.join(", ")}}`;
}
