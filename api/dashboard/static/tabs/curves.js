// A job's curves, its blow-ups, and what has happened to it.

import { download, get } from "../api.js";
import { createCurves } from "../curves.js";
import { h, render } from "../dom.js";
import { count, moment, plural, sentence } from "../format.js";
import { action, button, card, dialog, facts, keyed, problem, prose, table } from "../widgets.js";

const KINDS = { nan: "NaN", inf: "Inf" };
const OUTCOMES = { skip: "skipped the step", rollback: "rolled back", fail: "ended the job" };

export function curvesTab(root, signal, job, watch) {
  const below = h("div.columns.filled");
  const save = (label, format) =>
    button(
      label,
      action(() => download(`/v1/jobs/${job.id}/metrics?format=${format}`)),
      { title: `Download as ${label}` },
    );
  const curves = createCurves(signal, job, {
    refresh: () => refresh(),
    tools: [save("CSV", "csv"), save("TensorBoard", "tensorboard")],
    marksOf: ({ blowups }) =>
      blowups.map(({ step }, n) => ({
        step,
        label: `Blow-up at step ${count(step)}`,
        open: () => openBlowup(job, blowups, n),
      })),
  });
  root.append(curves.element, below);
  const refresh = watch(async (latest) => {
    const [reply] = await curves.load([latest]);
    render(
      below,
      reply.blowups.length > 0 && blowupList(job, reply),
      reply.remarks.length > 0 && remarkList(reply.remarks),
    );
    return reply.read < 1;
  });
}

function blowupList(job, { blowups, blowup_count }) {
  const rows = blowups.map((one, n) =>
    keyed(one.seq, [
      button(`Step ${count(one.step)}`, () => openBlowup(job, blowups, n), { class: "link" }),
      KINDS[one.kind],
      one.rank,
      h("code", one.layer),
      OUTCOMES[one.action],
    ]),
  );
  return card(
    "Blow-ups",
    blowup_count > blowups.length && h("p.muted.small", `The last ${blowups.length} of ${count(blowup_count)}.`),
    h("div.short", table("Blow-ups", ["When", "Kind", "Rank", "Layer", "The guard"], rows.reverse())),
  );
}

function remarkList(remarks) {
  const words = {
    started: (one) =>
      `started on ${plural(one.ranks, "rank")} of ${plural(one.threads, "thread")}, in ${one.precision} with ${one.isa}`,
    resumed: (one) => [`went on from step ${count(one.step)}: ${one.reason}`, ...(one.changes ?? [])].join("; "),
    finished: (one) => `ended at step ${count(one.step)}${one.message && `: ${one.message}`}`,
    failed: (one) => `failed: ${one.message}`,
    note: (one) => one.message,
  };
  const rows = remarks.map((one) =>
    keyed(one.seq, [h("span.muted", moment(1000 * one.time)), prose(sentence(words[one.type](one)))]),
  );
  return card("History", h("div.short", table("History", [["Time", "when"], "What"], rows.reverse())));
}

function openBlowup(job, blowups, first) {
  const [details, place] = [h("div.stack", { "aria-live": "polite" }), h("span.muted.grow")];
  let at = first;
  const step = (by) => () => show((at + by + blowups.length) % blowups.length);
  const more = blowups.length > 1 && [button("Previous", step(-1)), button("Next", step(1))];
  const element = dialog(
    "Blow-up",
    h(
      "div.stack",
      details,
      h(
        "div.row",
        place,
        more,
        button("Close", () => element.close()),
      ),
    ),
  );
  show(first);

  async function show(wanted) {
    at = wanted;
    const content = await get(`/v1/jobs/${job.id}/events?after=${blowups[at].seq - 1}&limit=1`).then(
      ({ items }) => describe(items[0]),
      problem,
    );
    if (at !== wanted) return;
    render(details, content);
    render(place, `${at + 1} of ${blowups.length}`);
  }
}

function describe(blowup) {
  const { samples = [], message = "" } = blowup;
  const whose = ["reduce", "update"].includes(blowup.phase) ? "in the batch" : `on rank ${blowup.rank}`;
  return [
    facts([
      ["Step", count(blowup.step)],
      ["Rank", blowup.rank],
      ["Layer", h("code", blowup.layer)],
      ["Phase", blowup.phase.replace("_", " ")],
      ["Found", [`${count(blowup.count)} × ${KINDS[blowup.kind]} in `, h("code", blowup.tensor)]],
      ["The guard", OUTCOMES[blowup.action]],
    ]),
    message && h("p.notice", prose(sentence(message))),
    samples.length > 0 && [
      h("h3", `${plural(samples.length, "sample")} ${whose}`),
      h(
        "ul.chips.short",
        { "aria-label": "Samples" },
        samples.map((name) => h("li", name)),
      ),
    ],
  ];
}
