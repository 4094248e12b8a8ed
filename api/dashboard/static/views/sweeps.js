// The list of sweeps.

import { get } from "../api.js";
import { h, render } from "../dom.js";
import { ago } from "../format.js";
import { badge, metric } from "../jobs.js";
import { poll } from "../poll.js";
import { button, empty, heading, keyed, table } from "../widgets.js";

const PAGE = 20;

export function sweepsView(root, signal) {
  const list = h("div.stack");
  root.append(heading("Sweeps"), list);
  let limit = PAGE;
  const more = () => {
    limit = Math.min(limit + PAGE, 1000);
    refresh();
  };
  const refresh = poll(root, signal, async () => {
    const page = await get(`/v1/sweeps?limit=${limit}`, signal);
    const columns = ["Name", "State", ["Trials", "number"], ["Best", "number"], ["Created", "number minor"]];
    const none = "A sweep searches for the best settings. Start one from a job's page, or with `fusefleet sweep`.";
    render(
      list,
      page.items.length ? h("div.card.flush", table("Sweeps", columns, page.items.map(row))) : empty("No sweeps yet", none),
      page.next && button("Show more", more),
    );
  });
}

function row(sweep) {
  return keyed(sweep.id, [
    h("a.name", { href: `#/sweeps/${sweep.id}` }, sweep.name),
    badge(sweep),
    `${sweep.trials.length} of ${sweep.total_trials}`,
    metric(sweep.metric)[2](sweep.best?.score),
    ago(sweep.created_at),
  ]);
}
