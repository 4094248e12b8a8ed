// Pause, resume, cancel, clone and delete.

import { request } from "../api.js";
import { h } from "../dom.js";
import { isActive } from "../jobs.js";
import { action, ask, button, toast } from "../widgets.js";

/** The buttons that suit the job's state. `refresh` is called after each change. */
export function jobActions(job, refresh) {
  const post = (verb, changes) =>
    request("POST", `/v1/jobs/${job.id}/${verb}`, { body: changes && JSON.stringify(changes) }).then(refresh);
  const cancel = () =>
    ask(
      {
        title: "Cancel this job?",
        text: `${job.name} stops, and keeps its checkpoints. You can still resume it later.`,
        verb: "Cancel the job",
        dismiss: "Keep it",
        danger: true,
      },
      () => post("cancel"),
    );
  const remove = () =>
    ask(
      {
        title: "Delete this job?",
        text: `The checkpoints, events and logs of ${job.name} will be removed for good.`,
        verb: "Delete the job",
        dismiss: "Keep it",
        danger: true,
      },
      async () => {
        await request("DELETE", `/v1/jobs/${job.id}`);
        location.hash = "#/jobs";
        toast(`Deleted ${job.name}.`);
      },
    );
  const resumeLabel = job.state === "succeeded" ? "Train longer" : "Resume";
  return [
    isActive(job)
      ? button(
          "Pause",
          action(() => job.stopping || post("pause")),
          { key: "run", "aria-disabled": job.stopping && "true" },
        )
      : button(resumeLabel, () => askToResume(job, post), { key: "run", class: job.state === "paused" && "primary" }),
    (isActive(job) || job.state === "paused") && button("Cancel", cancel, { key: "cancel" }),
    h("a.button", { key: "clone", href: `#/new/clone/${job.id}` }, "Clone"),
    !["starting", "running"].includes(job.state) && button("Delete", remove, { key: "delete" }),
  ];
}

function askToResume(job, post) {
  const { train } = job.spec;
  const unit = train.steps ? "steps" : "epochs";
  const isOver = job.step >= job.total_steps;
  const field = (label, attributes) =>
    h("label.stack.tight", label, h("input", { type: "number", required: true, ...attributes }));
  const fields = [
    field(`Total ${unit}`, { name: "length", min: 1, value: train[unit] * (isOver ? 2 : 1) }),
    field("Learning rate", { name: "lr", min: 0, step: "any", value: train.optimizer.lr }),
  ];
  const text = `${job.name} goes on from its last checkpoint.`;
  ask({ title: "Resume this job", text, fields, verb: "Resume" }, ({ length, lr }) => {
    const changes = {
      ...(+length !== train[unit] && { [unit]: +length }),
      ...(+lr !== train.optimizer.lr && { optimizer: { lr: +lr } }),
    };
    return post("resume", Object.keys(changes).length ? { train: changes } : undefined);
  });
}
