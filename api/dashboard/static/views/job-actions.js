// Pause, resume, cancel, clone, sweep, share and delete.

import { request } from "../api.js";
import { h } from "../dom.js";
import { isActive } from "../jobs.js";
import { action, ask, button, toast } from "../widgets.js";
import { askToResume } from "./resume.js";
import { mayChange, shareButton } from "./sharing.js";
import { askToSweep } from "./start-sweep.js";

/** The buttons that suit the job's state. `refresh` is called after each change. */
export function jobActions(job, refresh) {
  const post = (verb) => request("POST", `/v1/jobs/${job.id}/${verb}`).then(refresh);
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
  const copies = [
    h("a.button", { key: "clone", href: `#/new/clone/${job.id}` }, "Clone"),
    button(
      "Sweep",
      action(() => askToSweep(job)),
      { key: "sweep", class: "for-members" },
    ),
  ];
  if (!mayChange(job)) return copies;
  return [
    isActive(job)
      ? button(
          "Pause",
          action(() => job.stopping || post("pause")),
          { key: "run", "aria-disabled": job.stopping && "true" },
        )
      : button(
          resumeLabel,
          action(() => askToResume(job, refresh)),
          { key: "run", class: job.state === "paused" && "primary" },
        ),
    (isActive(job) || job.state === "paused") && button("Cancel", cancel, { key: "cancel" }),
    copies,
    shareButton(`/v1/jobs/${job.id}`, job.name),
    !["starting", "running"].includes(job.state) && button("Delete", remove, { key: "delete" }),
  ];
}
