// The list of jobs.

import { get } from "../api.js";
import { COLOURS } from "../chart.js";
import { h, render } from "../dom.js";
import { ago, count, moment, number, percent } from "../format.js";
import { badge, dataOf, isActive, jobLink, modelOf, progress, scoreOf } from "../jobs.js";
import { poll } from "../poll.js";
import { button, empty, heading, keyed, table } from "../widgets.js";

const PAGE = 100;
const FILTERS = {
  All: () => true,
  Active: isActive,
  Succeeded: (job) => job.state === "succeeded",
  Failed: (job) => job.state === "failed",
  Stopped: (job) => ["paused", "cancelled"].includes(job.state),
};

// They outlast the view, so that coming back from a job finds the list as it was left.
const chosen = new Set();
let [filter, words, pages] = ["All", "", 1];

export function jobsView(root, signal) {
  let [jobs, hasOlder] = [[], false];
  const [filters, compare, list] = [
    h("div.joined", { role: "group", "aria-label": "State" }),
    h("div"),
    h("div.stack"),
  ];
  const oninput = (event) => {
    words = event.target.value;
    draw();
  };
  const search = h("input.grow", {
    type: "search",
    "aria-label": "Search",
    placeholder: "Name, id, model or data",
    value: words,
    oninput,
  });
  const toolbar = h("div.row", { hidden: true }, filters, search, compare);
  root.append(heading("Jobs", h("a.button.primary", { href: "#/new" }, "New job")), toolbar, list);

  const refresh = poll(root, signal, async () => {
    const found = [];
    let page = { next: "" };
    for (let n = 0; n < pages && page.next !== null; n++) {
      page = await get(`/v1/jobs?limit=${PAGE}${page.next && `&cursor=${page.next}`}`, signal);
      found.push(...page.items);
    }
    hasOlder = page.next !== null;
    if (hasOlder) {
      // A long run must not drop out of sight behind the jobs that came after it.
      const { items } = await get("/v1/jobs?state=starting&state=running", signal);
      found.push(...items.filter((job) => !found.some((other) => other.id === job.id)));
    }
    const urgency = (job) => (job.state === "queued" ? (job.queue_position ?? 0) + 1 : isActive(job) ? 0 : 2 ** 31);
    jobs = found.sort((a, b) => urgency(a) - urgency(b));
    for (const id of chosen) if (!jobs.some((job) => job.id === id)) chosen.delete(id);
    draw();
  });

  function draw() {
    toolbar.hidden = !jobs.length;
    render(
      filters,
      Object.entries(FILTERS).map(([name, test]) => {
        const choose = () => {
          filter = name;
          draw();
        };
        return button([name, " ", h("span.muted", jobs.filter(test).length)], choose, {
          "aria-pressed": `${name === filter}`,
        });
      }),
    );
    render(
      compare,
      button(`Compare${chosen.size ? ` ${chosen.size}` : ""}`, () => (location.hash = `#/compare/${[...chosen]}`), {
        disabled: chosen.size < 2,
        title: `Tick from 2 to ${COLOURS.length} jobs`,
      }),
    );
    if (!jobs.length) {
      const text = "Start from a recipe, or send a spec with `fusefleet submit spec.yaml`.";
      return render(list, empty("No jobs yet", text, h("a.button.primary", { href: "#/new" }, "Train a first model")));
    }
    const matches = (job) =>
      [job.name, job.id, modelOf(job), dataOf(job)].join(" ").toLowerCase().includes(words.trim().toLowerCase());
    const rows = jobs.filter(FILTERS[filter]).filter(matches).map(row);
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
    const older = () => {
      pages += 1;
      refresh();
    };
    render(
      list,
      rows.length
        ? h("div.card.flush.jobs", table("Jobs", columns, rows))
        : empty("No job matches", "Try other words, or another state."),
      hasOlder && h("div.row", button("Load older jobs", older)),
    );
  }

  function row(job) {
    const onchange = () => {
      if (!chosen.delete(job.id)) chosen.add(job.id);
      draw();
    };
    const [checked, [score, scoreName]] = [chosen.has(job.id), scoreOf(job)];
    const disabled = !checked && chosen.size >= COLOURS.length;
    return keyed(job.id, [
      h("input", { type: "checkbox", "aria-label": `Compare ${job.name}`, checked, disabled, onchange }),
      [jobLink(job), h("div.muted.small", `${modelOf(job)} · ${dataOf(job)}`)],
      badge(job),
      [progress(job), job.error && h("div.small.error.clipped", { title: job.error.message }, job.error.message)],
      number(job.metrics.loss),
      h("span", { title: scoreName }, percent(job.metrics[score])),
      count(job.metrics.images_per_s),
      h("span.muted", { title: moment(job.created_at) }, ago(job.created_at)),
    ]);
  }
}
