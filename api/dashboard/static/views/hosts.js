// The hosts, and what runs on them.

import { get } from "../api.js";
import { h, render } from "../dom.js";
import { bytes, plural } from "../format.js";
import { badge, jobLink, progress } from "../jobs.js";
import { poll } from "../poll.js";
import { bar, card, heading, problem } from "../widgets.js";

export function hostsView(root, signal) {
  const grid = h("div.columns");
  const note =
    "Memory is what the jobs' estimates reserve. Slurm's nodes and fleets that you start yourself are not listed.";
  root.append(heading("Hosts"), grid, h("p.muted", note));
  poll(root, signal, async () => {
    const hosts = (await get("/v1/fleet", signal)).items;
    const ids = [...new Set(hosts.flatMap((host) => host.jobs))];
    const jobs = await Promise.all(ids.map((id) => get(`/v1/jobs/${id}`, signal)));
    render(
      grid,
      hosts.map((host) =>
        hostCard(
          host,
          jobs.filter((job) => host.jobs.includes(job.id)),
        ),
      ),
    );
  });
}

function hostCard(host, jobs) {
  const use = (name, share, text) =>
    h("div.progress", h("div.spread", h("span", name), h("span", text)), bar(share, name));
  const memory = host.memory_bytes ? `of ${bytes(host.memory_bytes)}` : "with no limit";
  return card(
    host.name,
    h(
      "div.stack",
      h("p.muted.small", `Launchers: ${host.launchers.join(", ") || "none"}`),
      host.error && problem({ message: host.error }),
      use("Cores", host.cores_in_use / host.cores, `${host.cores_in_use} of ${plural(host.cores, "core")}`),
      use("Memory", host.memory_in_use / (host.memory_bytes || Infinity), `${bytes(host.memory_in_use)} ${memory}`),
      jobs.map((job) =>
        h("div.stack.tight.tenant", { key: job.id }, h("div.spread", jobLink(job), badge(job)), progress(job)),
      ),
      !jobs.length && h("p.muted.tenant", "No job runs here."),
    ),
  );
}
