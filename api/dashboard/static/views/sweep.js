// One sweep: its trials in a table that sorts, their curves together, and the score against each parameter.

import { get, request } from "../api.js";
import { COLOURS } from "../chart.js";
import { createCurves } from "../curves.js";
import { h, render } from "../dom.js";
import { ago, count, number, sentence } from "../format.js";
import { badge, isActive, metric } from "../jobs.js";
import { poll } from "../poll.js";
import { scatter } from "../scatter.js";
import { action, ask, bar, button, card, empty, facts, keyed, prose, setTitle, table, toast } from "../widgets.js";
import { mayChange, shareButton } from "./sharing.js";

const ENDED = ["succeeded", "failed", "pruned", "cancelled"];
const shown = (value) => (typeof value === "number" ? number(value) : typeof value === "string" ? value : JSON.stringify(value));

export function sweepView(root, signal, id) {
  const [head, trials, plots, charts] = [h("div.stack"), h("div"), h("div.columns"), h("div.stack")];
  root.append(head, trials, plots, charts);
  let [order, curves, seen] = [null, null, null];
  const sortBy = (key) => {
    order = { key, sign: order?.key === key ? -order.sign : 1 };
    refresh();
  };

  const refresh = poll(root, signal, async (asked) => {
    const sweep = await get(`/v1/sweeps/${id}`, signal).catch((error) => {
      if (error.status !== 404) throw error;
    });
    if (!sweep) {
      const back = h("a.button", { href: "#/sweeps" }, "Sweeps");
      return root.replaceChildren(empty("No such sweep", `Sweep ${id} may have been deleted.`, back));
    }
    if (!asked && JSON.stringify(sweep) === seen) return false;
    const [, title, write] = metric(sweep.metric);
    const parameters = Object.entries(sweep.spec.sweep.parameters);
    const bestFirst = { key: "score", sign: sweep.metric === "loss" || metric(sweep.metric)[3] ? 1 : -1 };
    const rows = sorted(sweep.trials, order ?? bestFirst);
    setTitle(sweep.name);
    render(head, summary(sweep, refresh));
    render(trials, card("Trials", trialTable(sweep, rows, order ?? bestFirst, sortBy)));
    render(
      plots,
      parameters.map(([key, range]) => card(`${title} against ${key}`, scatter(pointsOf(sweep, key, range), write))),
    );
    const ids = rows.flatMap((row) => row.job ?? []).slice(0, COLOURS.length);
    const jobs = (await Promise.allSettled(ids.map((job) => get(`/v1/jobs/${job}`, signal)))).flatMap((one) => one.value ?? []);
    if (!jobs.length) return false;
    if (!curves) {
      curves = createCurves(signal, jobs[0], { refresh });
      charts.append(h("h2", `Curves of the table's first ${COLOURS.length} trials`), curves.element);
    }
    const replies = await curves.load(jobs.map((job) => ({ ...job, name: job.name.split(" ").at(-1) })));
    seen = JSON.stringify(sweep);
    return replies.some((reply) => reply.read < 1);
  });
}

/** Those with no value come last. */
function sorted(rows, { key, sign }) {
  const compare = (a, b) => (typeof a === "number" && typeof b === "number" ? a - b : shown(a).localeCompare(shown(b)));
  return rows.toSorted((a, b) => (a[key] == null) - (b[key] == null) || (a[key] == null ? 0 : sign * compare(a[key], b[key])));
}

function trialTable(sweep, rows, order, sortBy) {
  const [, title, write] = metric(sweep.metric);
  const keys = Object.keys(sweep.spec.sweep.parameters);
  const column = (key, name, kind) => {
    const arrow = order.key === key && h("span", { "aria-hidden": "true" }, order.sign > 0 ? " ▲" : " ▼");
    return [button([name, arrow], () => sortBy(key), { class: "link", "aria-pressed": String(order.key === key) }), kind];
  };
  const columns = [
    column("trial", "Trial"),
    column("state", "State"),
    column("steps", "Steps", "number"),
    column("score", title, "number"),
    ...keys.map((key) => column(key, key, "number")),
  ];
  const cells = (row) => [
    [
      row.job ? h("a", { href: `#/jobs/${row.job}` }, `#${row.trial}`) : `#${row.trial}`,
      sweep.best?.jobs.includes(row.job) && h("b", " best"),
    ],
    [badge(row), sweep.failures[row.trial] && h("p.muted.small", prose(sentence(sweep.failures[row.trial])))],
    count(row.steps),
    write(row.score),
    ...keys.map((key) => shown(row[key])),
  ];
  return table("Trials", columns, rows.map((row) => keyed(row.trial, cells(row))));
}

/** A list's values stand at even places, and a range's where they lie in it. */
function pointsOf(sweep, key, range) {
  const listed = (range.choice ?? range.grid)?.map(shown);
  const [low, high] = range.uniform ?? range.log_uniform ?? range.int ?? [];
  const warp = range.log_uniform ? Math.log : (value) => value;
  const place = (value) =>
    listed ? (listed.indexOf(shown(value)) + 0.5) / listed.length : (warp(value) - warp(low)) / (warp(high) - warp(low));
  const middle = range.log_uniform ? Math.sqrt(low * high) : (low + high) / 2;
  const ticks = listed?.filter((_, n) => n % Math.ceil(listed.length / 6) === 0) ?? [low, middle, high];
  const points = sweep.trials
    .filter((row) => row.score != null)
    .map((row) => ({
      x: place(row[key]),
      y: row.score,
      href: `#/jobs/${row.job}`,
      label: `Trial ${row.trial}, ${row.state}: ${shown(row[key])}`,
      kind: sweep.best?.jobs.includes(row.job) ? "best" : row.state === "succeeded" ? "whole" : "partial",
    }));
  return { points, ticks: ticks.map((value) => [place(value), shown(value)]) };
}

function summary(sweep, refresh) {
  const [, title, write] = metric(sweep.metric);
  const post = (verb) => request("POST", `/v1/sweeps/${sweep.id}/${verb}`).then(refresh);
  const remove = () =>
    ask(
      { title: "Delete this sweep?", text: `All the trials of ${sweep.name} will be removed for good.`, verb: "Delete the sweep", dismiss: "Keep it", danger: true },
      async () => {
        await request("DELETE", `/v1/sweeps/${sweep.id}`);
        location.hash = "#/sweeps";
        toast(`Deleted ${sweep.name}.`);
      },
    );
  const control = (label) => button(label, action(() => post(label.toLowerCase())), { key: label });
  const controls = mayChange(sweep) && [
    isActive(sweep) && control("Pause"),
    ["paused", "cancelled"].includes(sweep.state) && control("Resume"),
    ["running", "paused"].includes(sweep.state) && control("Cancel"),
    shareButton(`/v1/sweeps/${sweep.id}`, sweep.name),
    !isActive(sweep) && button("Delete", remove, { key: "delete" }),
  ];
  const ended = sweep.trials.filter((row) => ENDED.includes(row.state)).length;
  const { score, spread } = sweep.best ?? {};
  return [
    h(
      "div.heading",
      h("div", h("div.row", h("h1", sweep.name), badge(sweep)), h("p.muted.small", h("code", sweep.id), ` · created ${ago(sweep.created_at)}`)),
      h("div.row", controls),
    ),
    h(
      "section.card.summary",
      { "aria-label": "Summary" },
      h("div.progress", bar(ended / sweep.total_trials, "Progress", sweep.state), h("span", `${ended} of ${sweep.total_trials} trials have ended`)),
      facts([
        [`Best ${title.toLowerCase()}`, write(score) + (spread == null ? "" : ` ± ${write(spread)}`)],
        ["Stopped early", count(sweep.trials.filter((row) => row.state === "pruned").length)],
        ["Failed", count(Object.keys(sweep.failures).length)],
      ]),
    ),
    sweep.error && h("p.notice.bad", { role: "alert" }, prose(sentence(sweep.error.message))),
  ];
}
