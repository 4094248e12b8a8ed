// The dialog that resumes a job, or trains a finished one for longer.

import { get, request } from "../api.js";
import { h } from "../dom.js";
import { count, number, plural } from "../format.js";
import { ask } from "../widgets.js";

const field = (label, attributes, hint) =>
  h(
    "div.stack.tight",
    h("label.stack.tight", label, h("input", { type: "number", min: 1, required: true, ...attributes })),
    hint && h("p.muted.small", hint),
  );

export async function askToResume(job, refresh) {
  const course = await get(`/v1/dashboard/jobs/${job.id}/course`);
  const { train } = job.spec;
  const unit = ["time_budget", "steps", "epochs"].find((key) => train[key]);
  const isOver = job.state === "succeeded" && !course.stopped_early;
  const rate = Number((train.optimizer.lr * course.lr_factor).toPrecision(12));
  const patience = train.early_stopping?.patience;
  const period = train.eval_every ? "evaluation" : "epoch";
  const fields = [
    field(`Total ${unit === "time_budget" ? "seconds" : unit}`, {
      name: "length",
      step: unit === "time_budget" ? "any" : 1,
      ...(isOver ? { min: train[unit] + 1, value: 2 * train[unit] } : { value: train[unit] }),
    }),
    field("Learning rate", { name: "lr", min: 0, step: "any", value: rate }, aboutTheRate(job, course.rollbacks, rate)),
    course.stopped_early &&
      field(
        `Patience, in ${period}s`,
        { name: "patience", min: patience + 1, value: 2 * patience, required: false },
        `It stopped early, after ${plural(patience, period)} with no improvement. Leave this empty to train to the end.`,
      ),
  ];
  const question = {
    title: job.state === "succeeded" ? "Train this job for longer" : "Resume this job",
    text: `${job.name} goes on from its last checkpoint. It has taken ${count(job.step)} of ${plural(job.total_steps, "step")}.`,
    fields,
    verb: "Resume",
    doing: "Checking the changes",
  };
  ask(question, (given, signal) => {
    // Only a rate that differs from the spec's cancels the rollbacks' factor, so the spec's own is given a hair higher.
    const lr = +given.lr === train.optimizer.lr ? given.lr * (1 + Number.EPSILON) : +given.lr;
    const changes = {
      ...(+given.length !== train[unit] && { [unit]: +given.length }),
      ...(+given.lr !== rate && { optimizer: { lr } }),
      ...(course.stopped_early && { early_stopping: given.patience ? { patience: +given.patience } : null }),
    };
    return request("POST", `/v1/jobs/${job.id}/resume`, { body: JSON.stringify({ train: changes }), signal }).finally(
      refresh,
    );
  });
}

function aboutTheRate({ spec: { train }, metrics }, rollbacks, rate) {
  const sentences = [
    rollbacks > 0 &&
      `${plural(rollbacks, "rollback")} lowered it from the spec's ${number(train.optimizer.lr)}. Another rate is used as you give it.`,
    train.schedule.name !== "constant" &&
      `This is the peak of the ${train.schedule.name} schedule, which follows the total length.`,
    metrics.lr != null && number(metrics.lr) !== number(rate) && `The last logged step used ${number(metrics.lr)}.`,
  ];
  return sentences.filter(Boolean).join(" ");
}
