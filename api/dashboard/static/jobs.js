// What every view says of a job.

import { h } from "./dom.js";
import { count, duration, number, percent } from "./format.js";
import { METRICS, TASKS } from "./tasks.js";
import { bar } from "./widgets.js";

const WAITS = {
  cores: "free cores",
  memory: "free memory",
  disk: "room on the disk",
  hosts: "free hosts",
  slurm: "Slurm",
};

export const isActive = (job) => ["queued", "starting", "running"].includes(job.state);
export const jobLink = (job) => h("a.name", { href: `#/jobs/${job.id}` }, job.name || job.id);
/** The start of its id, if its name does not set it apart from the `others`. */
export const tagOf = (job, others) =>
  others.some(({ id, name }) => id !== job.id && name === job.name) && job.id.slice(0, 4);
export const modelOf = (job) => job.spec.model.arch ?? job.spec.model.file?.split("/").pop() ?? "own layers";
export const dataOf = (job) => job.spec.data.builtin ?? job.spec.data.path.split("/").at(-1);

/** A row of `configs/tasks.py`, which the coordinator serves as `tasks.js`. The first is the default. */
export const taskOf = (job) => TASKS[job.spec.data.task] ?? Object.values(TASKS)[0];

/** A field of an evaluation, its name, the function that writes its value, and whether less is better. */
export function metric(key) {
  const { title = "validation loss", is_fraction, is_error } = METRICS[key] ?? {};
  return [key, title.replace(/^[a-z](?![A-Z])/, (first) => first.toUpperCase()), is_fraction ? percent : number, is_error];
}

/** The evaluation's main figure. */
export const scoreOf = (job) => metric(taskOf(job).shown[0]);

export function badge(job) {
  return h("span.badge", { class: job.state }, { pause: "pausing", cancel: "cancelling" }[job.stopping] ?? job.state);
}

/** Its place in the queue, its time left, or how long it has trained. */
export function outlook(job) {
  if (job.waiting_for || job.state === "queued") {
    const place = job.queue_position != null && `#${job.queue_position} in the queue`;
    return [place, job.waiting_for && `waiting for ${WAITS[job.waiting_for]}`].filter(Boolean).join(", ");
  }
  if (isActive(job)) return job.seconds_left != null && h("span.forecast", `${duration(job.seconds_left)} left`);
  return (
    job.seconds_trained > 0 && `trained for ${job.seconds_trained < 1 ? "under 1 s" : duration(job.seconds_trained)}`
  );
}

export function progress(job) {
  let share = job.step / job.total_steps;
  let text = `${count(job.step)} of ${count(job.total_steps)} steps`;
  if (job.state === "succeeded" && share < 1) text = `stopped early, at ${text}`;
  if (job.state === "starting") {
    const { phase = "starting", done, total } = job.progress ?? {};
    share = total ? done / total : null;
    text = total ? `${phase}, ${percent(share)}` : phase;
  }
  return h(
    "div.progress",
    bar(share, "Progress", job.state),
    h("div.spread", h("span", text), h("span", outlook(job))),
  );
}
