// The list of jobs.

import { get } from "../api.js";
import { COLOURS } from "../chart.js";
import { h, render } from "../dom.js";
import { ago, count, moment, number } from "../format.js";
import { badge, dataOf, jobLink, modelOf, progress, scoreOf } from "../jobs.js";
import { poll } from "../poll.js";
import { button, empty, heading, keyed, table } from "../widgets.js";
import { ownerOf } from "./sharing.js";

const PAGE = 100;
const FILTERS = {
  All: ["queued", "starting", "running", "paused", "succeeded", "failed", "cancelled"],
  Active: ["queued", "starting", "running"],
  Succeeded: ["succeeded"],
  Failed: ["failed"],
  Stopped: ["paused", "cancelled"],
};

// They outlast the view, so that coming back from a job finds the list as it was left.
const chosen = new Set();
let [filter, words, pages] = ["All", "", 1];

export function jobsView(root, signal) {
  let [found, isSearch] = [null, false];
  const [filters, compare, list] = [
    h("div.joined", { role: "group", "aria-label": "State" }),
    h("div"),
    h("div.stack"),
  ];
  const narrowTo = (newFilter, newWords) => {
    [filter, words, pages] = [newFilter, newWords, 1];
    refresh();
  };
  const search = h("input.grow", {
    type: "search",
    "aria-label": "Search",
    placeholder: "Name, id, model or data",
    maxlength: 200,
    value: words,
    oninput: ({ target }) => narrowTo(filter, target.value),
  });
  const toolbar = h("div.row", { hidden: true }, filters, search, compare);
  root.append(heading("Jobs", h("a.button.primary", { href: "#/new" }, "New job")), toolbar, list);

  const refresh = poll(root, signal, async () => {
    const [ticked, query] = [[...chosen], new URLSearchParams({ search: words, limit: pages * PAGE })];
    for (const state of FILTERS[filter]) query.append("state", state);
    for (const id of ticked) query.append("ticked", id);
    found = await get(`/v1/dashboard/jobs?${query}`, signal);
    isSearch = query.get("search") !== "";
    for (const id of ticked) if (!found.ticked.includes(id)) chosen.delete(id);
    draw();
  });

  function draw() {
    const countOf = (name) => FILTERS[name].reduce((sum, state) => sum + (found.counts[state] ?? 0), 0);
    toolbar.hidden = !isSearch && !countOf("All");
    render(
      filters,
      Object.keys(FILTERS).map((name) =>
        button([name, " ", h("span.muted", count(countOf(name)))], () => narrowTo(name, words), {
          "aria-pressed": `${name === filter}`,
        }),
      ),
    );
    render(
      compare,
      button(`Compare${chosen.size ? ` ${chosen.size}` : ""}`, () => (location.hash = `#/compare/${[...chosen]}`), {
        disabled: chosen.size < 2,
        title: `Tick from 2 to ${COLOURS.length} jobs`,
      }),
    );
    if (toolbar.hidden) {
      const text = "Start from a recipe, or send a spec with `fusefleet submit spec.yaml`.";
      return render(list, empty("No jobs yet", text, h("a.button.primary", { href: "#/new" }, "Train a first model")));
    }
    const rows = found.items.map(row);
    const columns = [
      [h("span.unseen", "Compare"), "tick"],
      "Job",
      "State",
      ["Progress", "wide"],
      ["Loss", "number minor"],
      ["Score", "number minor"],
      ["Images/s", "number minor"],
      ["Created", "number minor"],
    ];
    const more = () => {
      pages += 1;
      refresh();
    };
    render(
      list,
      rows.length
        ? h("div.card.flush.jobs", table("Jobs", columns, rows))
        : empty("No job matches", "Try other words, or another state."),
      found.has_more && h("div.row", button("Show more jobs", more)),
    );
  }

  function row(job) {
    const onchange = () => {
      if (!chosen.delete(job.id)) chosen.add(job.id);
      draw();
    };
    const [checked, [score, scoreName, write]] = [chosen.has(job.id), scoreOf(job)];
    const disabled = !checked && chosen.size >= COLOURS.length;
    return keyed(job.id, [
      h("input", { type: "checkbox", "aria-label": `Compare ${job.name}`, checked, disabled, onchange }),
      [jobLink(job), h("div.muted.small", h("code", job.id.slice(0, 4)), ` · ${modelOf(job)} · ${dataOf(job)}`, ownerOf(job))],
      badge(job),
      [progress(job), job.error && h("div.small.error.clipped", { title: job.error.message }, job.error.message)],
      number(job.metrics.loss),
      h("span", { title: scoreName }, write(job.metrics[score])),
      count(job.metrics.images_per_s),
      h("span.muted", { title: moment(job.created_at) }, ago(job.created_at)),
    ]);
  }
}
