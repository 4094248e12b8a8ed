// Several jobs' curves on the same charts, and the differences between their specs.

import { get } from "../api.js";
import { COLOURS } from "../chart.js";
import { createCurves } from "../curves.js";
import { h, render } from "../dom.js";
import { count, number } from "../format.js";
import { badge, isActive, jobLink, scoreOf, tagOf } from "../jobs.js";
import { poll } from "../poll.js";
import { card, heading, table } from "../widgets.js";

const UNSHOWN = /^(name$|data\.found\.)/; // the second are only checksums

export function compareView(root, signal, list) {
  const ids = [...new Set(list.split(","))].slice(0, COLOURS.length);
  const [tables, charts] = [h("div.stack"), h("div")];
  root.append(
    heading(`Compare ${ids.length} jobs`, h("a.button", { href: "#/jobs" }, "Choose others")),
    charts,
    tables,
  );
  let curves, seen;
  const refresh = poll(root, signal, async (asked) => {
    const jobs = await Promise.all(ids.map((id) => get(`/v1/jobs/${id}`, signal)));
    const stamp = JSON.stringify(jobs);
    if (!asked && stamp === seen && !jobs.some(isActive)) return false;
    seen = null;
    render(tables, differences(jobs), results(jobs));
    if (!curves) charts.append((curves = createCurves(signal, jobs[0], { refresh })).element);
    const replies = await curves.load(jobs);
    seen = stamp;
    return replies.some((reply) => reply.read < 1);
  });
}

/** A column for each job. On a narrow screen a row's cells wrap, and each shows its job's colour. */
function sideBySide(title, first, jobs, rows) {
  const swatched = (content, n) => h("span.swatched", { style: { "--colour": COLOURS[n] } }, content);
  const names = jobs.map((job, n) => swatched([jobLink(job), " ", h("code", tagOf(job, jobs))], n));
  const body = rows.map(([name, ...cells]) => [name, ...cells.map(swatched)]);
  return h("div.even", table(title, [first, ...names], body));
}

function results(jobs) {
  const [score, scoreName, write] = scoreOf(jobs[0]);
  const rows = Object.entries({
    State: badge,
    Step: (job) => count(job.step),
    "Training loss": (job) => number(job.metrics.loss),
    "Validation loss": (job) => number(job.metrics.val_loss),
    [scoreName]: (job) => write(job.metrics[score]),
    "Images a second": (job) => count(job.metrics.images_per_s),
  }).map(([name, cell]) => [name, ...jobs.map((job) => cell(job))]);
  return card("Latest results", sideBySide("Latest results", "Figure", jobs, rows));
}

function differences(jobs) {
  const specs = jobs.map((job) => new Map(leaves(job.spec)));
  const keys = new Set(specs.flatMap((spec) => [...spec.keys()]));
  const rows = [...keys]
    .filter((key) => !UNSHOWN.test(key) && specs.some((spec) => spec.get(key) !== specs[0].get(key)))
    .map((key) => [h("code", key), ...specs.map((spec) => spec.get(key) ?? h("span.muted", "not set"))]);
  const title = "Differences between the specs";
  return card(title, rows.length ? sideBySide(title, "Key", jobs, rows) : h("p.muted", "None but their names."));
}

/** Each path in a spec, with its value as text. A list of plain values counts as one. */
function* leaves(value, path = "") {
  const isList = Array.isArray(value);
  if (value === null || typeof value !== "object") yield [path, String(value)];
  else if (isList && value.every((item) => typeof item !== "object")) yield [path, `[${value.join(", ")}]`];
  else
    for (const [key, item] of Object.entries(value))
      yield* leaves(item, isList ? `${path}[${key}]` : path ? `${path}.${key}` : key);
}
