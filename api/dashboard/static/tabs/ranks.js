// Where each rank's time goes, and how the job's fleets have crashed.

import { get } from "../api.js";
import { h, render } from "../dom.js";
import { count, milliseconds, moment, percent, plural, sentence } from "../format.js";
import { card, empty, facts, prose, table } from "../widgets.js";

export function ranksTab(root, signal, { id }, watch) {
  const content = h("div.stack");
  root.append(content);
  watch(async (job) => {
    const reply = await get(`/v1/dashboard/jobs/${id}/ranks`, signal);
    render(
      content,
      reply.images_per_s
        ? timings(job, reply)
        : empty("No timings yet", "They come with a fleet's second logged step."),
      reply.started && fleet(reply.started),
      job.crashes.length > 0 && crashes(job.crashes),
    );
    return reply.read < 1;
  });
}

function timings(job, reply) {
  // A lone rank reports only its pace, and has nobody to wait for.
  const { compute_s: compute = [job.spec.train.batch_size / reply.images_per_s], wait_s: wait = [0] } = reply;
  const longest = Math.max(...compute.map((seconds, rank) => seconds + wait[rank]));
  const rows = compute.map((seconds, rank) => {
    const process = job.ranks.find((one) => one.rank === rank);
    const part = (kind, own) => h("span", { class: kind, style: { width: `${(100 * own) / longest}%` } });
    return [
      [rank, " ", rank === reply.slow_rank && h("span.badge.paused", "slow")],
      process ? [process.host, h("span.muted", ` pid ${process.pid}`)] : "–",
      h("div.split", part("compute", seconds), part("waiting", wait[rank])),
      milliseconds(seconds),
      milliseconds(wait[rank]),
      percent(wait[rank] / (seconds + wait[rank])),
    ];
  });
  const key = (name) => [h("span.swatched", { class: name.toLowerCase() }, name), "number"];
  const columns = [
    "Rank",
    ["Host", "minor"],
    ["One step", "wide"],
    key("Compute"),
    key("Waiting"),
    ["Share waiting", "number minor"],
  ];
  const title = "Compute against waiting";
  const note =
    "Means over the last logged steps, without the fleet's first. If all ranks wait, the link is slow. If all but one do, that one is.";
  return card(title, h("p.muted.small", note), table(title, columns, rows));
}

const fleet = (started) =>
  card(
    "Fleet",
    facts([
      ["Size", `${plural(started.ranks, "rank")} of ${plural(started.threads, "thread")}`],
      ["Instructions", started.isa],
      ["Precision", started.precision],
      ["Batch norm", started.sync_bn ? "synchronised" : "by rank"],
    ]),
  );

function crashes(all) {
  const rows = all.map((one) => [
    moment(one.time),
    count(one.step),
    one.rank ?? "–",
    prose(sentence(one.message)),
    one.restarted ? "yes" : "no",
  ]);
  return card(
    "Crashes",
    table("Crashes", [["Time", "when minor"], "Step", "Rank", "Cause", "Restarted"], rows.reverse()),
  );
}
