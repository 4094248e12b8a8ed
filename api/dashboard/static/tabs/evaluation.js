// A checkpoint's evaluation: the confusion matrix or the plots, the scores by class, and the worst mistakes as pictures.

import { get, request } from "../api.js";
import { h, render } from "../dom.js";
import { count, percent } from "../format.js";
import { isActive, metric, taskOf } from "../jobs.js";
import { METRICS } from "../tasks.js";
import { busy, card, empty, facts, problem, select, table } from "../widgets.js";
import { confusionMatrix } from "./matrix.js";
import { gallery } from "./mistakes.js";
import { targetCards } from "./targets.js";

const MOST_ROWS = 300; // of a table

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
    const curves = await get(
      `/v1/dashboard/jobs/${job.id}/curves?low=${checkpoint.step}&high=${checkpoint.step}`,
      signal,
    );
    if (curves.read < 1) return true;
    shown = checkpoint.sha256;
    const { classes, cases } = evaluation;
    figures.replaceChildren(
      scoresAt(checkpoint.step, curves.eval),
      taskOf(job).has_targets
        ? targetCards(evaluation)
        : h("div.columns", confusions(evaluation), classScores(classes), cases?.length > 0 && caseScores(cases)),
    );
    render(mistakes, gallery(evaluation.worst, [], busy("Drawing the samples")));
    drawing = drawing.then(() => drawMistakes(checkpoint, evaluation.worst)); // in turn, since each starts a process
  });

  async function drawMistakes({ name, sha256 }, worst) {
    if (sha256 !== shown || !worst.length) return;
    const content = await request("GET", `/v1/dashboard/jobs/${job.id}/pictures/${name}`, { signal }).then(
      (pictures) => gallery(worst, pictures),
      (error) =>
        gallery(worst, [], problem({ message: `there are no pictures: ${error.message.replace(/^data\.\w+: /, "")}` })),
    );
    if (sha256 === shown) render(mistakes, content);
  }
}

function scoresAt(step, curve) {
  const place = curve.step.indexOf(step);
  const present = ["loss", ...Object.keys(METRICS)].filter((key) => key in curve).map(metric);
  const pairs = present.map(([key, name, write]) => [name, write(curve[key].mean[place])]);
  return card("Scores", facts(pairs));
}

function caseScores(cases) {
  const worstFirst = cases.toSorted((a, b) => (a.dice ?? 2) - (b.dice ?? 2)).slice(0, MOST_ROWS);
  const rows = worstFirst.map(({ sample, dice }) => [h("span.breaks", sample), percent(dice)]);
  return card(
    "Images",
    h(
      "p.muted.small",
      `${rows.length < cases.length ? `The ${rows.length} of the lowest Dice` : "The lowest Dice first"}, without the background.`,
    ),
    h("div.tall", table("Images", ["Image", ["Dice", "number"]], rows)),
  );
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
  const worstFirst = classes.toSorted((a, b) => (a.recall ?? 2) - (b.recall ?? 2)).slice(0, MOST_ROWS);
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
