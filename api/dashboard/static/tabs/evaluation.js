// A checkpoint's evaluation: the confusion matrix, the scores by class, and the worst mistakes as pictures.

import { get } from "../api.js";
import { h, render } from "../dom.js";
import { count, number, percent } from "../format.js";
import { isActive } from "../jobs.js";
import { busy, card, empty, problem, select, table } from "../widgets.js";
import { confusionMatrix } from "./matrix.js";

const MOST_CLASSES = 300; // rows of the table

export function evaluationTab(root, signal, job, watch) {
  const [chooser, figures, mistakes] = [h("div.row"), h("div.stack"), h("div")];
  root.append(chooser, figures, mistakes);
  let [choice, shown, drawing] = ["best", null, Promise.resolve()];

  const refresh = watch(async (latest) => {
    const shelf = (await get(`/v1/dashboard/jobs/${job.id}/shelf`, signal)).filter((one) => one.evaluated);
    if (!shelf.length) {
      const why =
        "One follows each epoch, and the last step. It needs a validation split, or a `data.val_fraction` above 0.";
      shown = null;
      for (const part of [chooser, mistakes]) render(part);
      return figures.replaceChildren(empty(isActive(latest) ? "No evaluation yet" : "This job has no evaluation", why));
    }
    const best = shelf.find((one) => one.best) ?? shelf[0];
    const checkpoint = shelf.find((one) => one.name === choice) ?? best;
    const options = [["best", `best (${best.name})`], ...shelf.map(({ name }) => [name, name])];
    render(
      chooser,
      select("Checkpoint", options, checkpoint.name === choice ? choice : "best", (name) => {
        choice = name;
        refresh();
      }),
    );
    if (checkpoint.sha256 === shown) return;
    const evaluation = await get(`/v1/jobs/${job.id}/checkpoints/${checkpoint.name}/evaluation`, signal);
    shown = checkpoint.sha256;
    figures.replaceChildren(h("div.columns", confusions(evaluation), classScores(evaluation.classes)));
    render(mistakes, gallery(evaluation.worst, [], busy("Drawing the samples")));
    drawing = drawing.then(() => drawMistakes(checkpoint, evaluation.worst)); // in turn, since each starts a process
  });

  async function drawMistakes({ name, sha256 }, worst) {
    if (sha256 !== shown || !worst.length) return;
    const content = await get(`/v1/dashboard/jobs/${job.id}/pictures/${name}`, signal).then(
      (pictures) => gallery(worst, pictures),
      (error) => gallery(worst, [], problem({ message: `there are no pictures: ${error.message}` })),
    );
    if (sha256 === shown) render(mistakes, content);
  }
}

function confusions({ classes, confusion_matrix, confusions: commonest }) {
  if (confusion_matrix) return card("Confusion matrix", confusionMatrix(classes, confusion_matrix));
  const rows = commonest.map((one) => [one.label, one.predicted, count(one.count)]);
  return card(
    "Commonest confusions",
    h("p.muted.small", "There are too many classes for a matrix."),
    h("div.tall", table("Commonest confusions", ["True class", "Taken for", ["Count", "number"]], rows)),
  );
}

function classScores(classes) {
  const scores = {
    precision: "Precision",
    recall: "Recall",
    ...(classes[0]?.iou != null && { iou: "IoU", dice: "Dice" }),
  };
  const worstFirst = classes.toSorted((a, b) => (a.recall ?? 2) - (b.recall ?? 2)).slice(0, MOST_CLASSES);
  const rows = worstFirst.map((one) => [
    one.name,
    count(one.count),
    ...Object.keys(scores).map((key) => percent(one[key])),
  ]);
  const columns = [
    "Class",
    ...[scores.iou ? "Pixels" : "Samples", ...Object.values(scores)].map((name) => [name, "number"]),
  ];
  return card(
    "Classes",
    h(
      "p.muted.small",
      rows.length < classes.length ? `The ${rows.length} of the lowest recall.` : "The lowest recall first.",
    ),
    h("div.tall", table("Classes", columns, rows)),
  );
}

function gallery(worst, pictures, status) {
  if (!worst.length) return card("Worst mistakes", h("p.muted", "None: every validation sample is right."));
  const figures = worst.map(({ sample, label, predicted, probability, accuracy, loss }, n) =>
    h(
      "figure",
      pictures[n]
        ? h("img", { src: pictures[n], alt: `Sample ${sample}` })
        : h("div.placeholder", pictures[n] === null && "Cannot be read"),
      h(
        "figcaption.small",
        label == null
          ? h("strong", `${percent(accuracy)} of its pixels right`)
          : [
              h("div", h("strong", label)),
              h("div", "taken for ", h("span.error", predicted)),
              h("div.muted", `${percent(probability)} sure`),
            ],
        h("div.muted", `loss ${number(loss)}`),
        h(
          "div.muted.breaks",
          /^\d+$/.test(sample) ? `#${sample}` : sample.split(/(?<=[/_])/).map((part) => [part, h("wbr")]),
        ),
      ),
    ),
  );
  return card("Worst mistakes", h("div.stack", status, h("div.gallery", figures)));
}
