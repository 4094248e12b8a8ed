// One job: its state and its latest figures, over a row of tabs.

import { get } from "../api.js";
import { h, render } from "../dom.js";
import { ago, count, moment, number, plural, sentence } from "../format.js";
import { badge, dataOf, isActive, modelOf, progress, scoreOf } from "../jobs.js";
import { poll } from "../poll.js";
import { checkpointsTab } from "../tabs/checkpoints.js";
import { curvesTab } from "../tabs/curves.js";
import { evaluationTab } from "../tabs/evaluation.js";
import { layersTab } from "../tabs/layers.js";
import { logsTab } from "../tabs/logs.js";
import { predictTab } from "../tabs/predict.js";
import { ranksTab } from "../tabs/ranks.js";
import { specTab } from "../tabs/spec.js";
import { empty, facts, prose, setTitle } from "../widgets.js";
import { jobActions } from "./job-actions.js";
import { ownerOf } from "./sharing.js";

// A tab gets its element, a signal that aborts when it is left, the job, and `watch`. That is `poll`, but it hands the
// latest job to its work, and rests while the job is stopped.
const TABS = new Map([
  ["curves", curvesTab],
  ["evaluation", evaluationTab],
  ["predict", predictTab],
  ["layers", layersTab],
  ["ranks", ranksTab],
  ["logs", logsTab],
  ["checkpoints", checkpointsTab],
  ["spec", specTab],
]);

export function jobView(root, signal, id) {
  const [head, tabs, panel] = [h("div.stack"), h("nav.tabs", { "aria-label": "Job" }), h("div")];
  root.append(head, tabs, panel);
  let job, tab, leaveTab;
  signal.addEventListener("abort", () => leaveTab?.abort());

  const refresh = poll(root, signal, async () => {
    try {
      job = await get(`/v1/jobs/${id}`, signal);
    } catch (error) {
      if (error.status !== 404) throw error;
      leaveTab?.abort();
      return root.replaceChildren(
        empty("No such job", `Job ${id} may have been deleted.`, h("a.button", { href: "#/jobs" }, "Jobs")),
      );
    }
    setTitle(job.state === "running" ? `${Math.floor((100 * job.step) / job.total_steps)}% ${job.name}` : job.name);
    render(head, summary(job, refresh));
    if (!leaveTab) openTab();
  });

  function openTab() {
    leaveTab?.abort();
    leaveTab = new AbortController();
    const [element, left] = [h("div.stack"), leaveTab.signal];
    const watch = (work) => {
      let seen;
      return poll(element, left, async (asked) => {
        const stamp = JSON.stringify(job);
        if (!asked && stamp === seen && !isActive(job)) return false;
        seen = null;
        const again = await work(job);
        seen = stamp;
        return again;
      });
    };
    render(
      tabs,
      [...TABS.keys()].map((name) =>
        h("a", { href: `#/jobs/${id}/${name}`, "aria-current": name === tab && "page" }, name),
      ),
    );
    panel.replaceChildren(element);
    TABS.get(tab)(element, left, job, watch);
  }

  return (part) => {
    tab = TABS.has(part) ? part : "curves";
    if (job) openTab();
  };
}

function summary(job, refresh) {
  const [{ metrics }, [score, scoreName, write]] = [job, scoreOf(job)];
  const about = h(
    "p.muted.small",
    h("code", job.id),
    ` · ${modelOf(job)} · ${dataOf(job)} · `,
    h("span", { title: moment(job.created_at) }, `created ${ago(job.created_at)}`),
    ownerOf(job),
    job.sweep && [" · ", h("a", { href: `#/sweeps/${job.sweep}` }, "a trial of a sweep")],
    job.restarts > 0 && ` · ${plural(job.restarts, "restart")}`,
  );
  const figures = facts([
    ["Epoch", count(metrics.epoch) + (job.spec.train.epochs ? ` of ${count(job.spec.train.epochs)}` : "")],
    ["Loss", number(metrics.loss)],
    [scoreName, write(metrics[score])],
    ["Images a second", count(metrics.images_per_s)],
  ]);
  return [
    h(
      "div.heading",
      h("div", h("div.row", h("h1", job.name || job.id), badge(job)), about),
      h("div.row", jobActions(job, refresh)),
    ),
    h("section.card.summary", { "aria-label": "Summary" }, progress(job), figures),
    job.error &&
      h(
        "p.notice.bad",
        { role: "alert" },
        prose(sentence(job.error.message)),
        " ",
        h("a", { href: `#/jobs/${job.id}/logs` }, "See the logs"),
      ),
  ];
}
