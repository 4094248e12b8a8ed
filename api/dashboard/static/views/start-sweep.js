// The dialog that starts a sweep from a job's spec.

import { get, request } from "../api.js";
import { h } from "../dom.js";
import { ask } from "../widgets.js";

export async function askToSweep(job) {
  const { text: spec } = await get(`/v1/dashboard/jobs/${job.id}/spec?clone=true`);
  const around = (value, factor) => `{log_uniform: [${[value / factor, value * factor].map((one) => Number(one.toPrecision(2))).join(", ")}]}`;
  const { lr, weight_decay } = job.spec.train.optimizer;
  const section = [
    "sweep:",
    "  parameters:",
    `    train.optimizer.lr: ${around(lr || 0.01, 10)}`,
    `    train.optimizer.weight_decay: ${around(weight_decay || 1e-4, 10)}`,
    "  trials: 12",
    ...(job.spec.train.time_budget ? ["  stopping: none"] : []),
  ].join("\n");
  const editor = h("textarea.section", { name: "section", rows: 8, spellcheck: "false", required: true }, section);
  const question = {
    title: "Start a sweep",
    text: `Each trial is ${job.name} with other values. Any key of the spec can be a parameter, with uniform, log_uniform, int, choice or grid.`,
    fields: h("label.stack.tight", "The search", editor),
    verb: "Start the sweep",
    doing: "Checking the search and the data",
  };
  ask(question, async (given, signal) => {
    // The section comes first, so that a mistake's line is the one that the user sees.
    const sweep = await request("POST", "/v1/sweeps", { body: `${given.section}\n${spec}`, signal });
    location.hash = `#/sweeps/${sweep.id}`;
  });
}
