// An evaluation with a score for each output: precision-recall curves, or predicted against true values.

import { h } from "../dom.js";
import { count, number, percent } from "../format.js";
import { card, table } from "../widgets.js";

const MOST_ROWS = 300;
const [SIDE, LEFT, TOP] = [160, 12, 6]; // of a plot, in its own units
const COLUMNS = {
  threshold: ["Threshold", number],
  precision: ["Precision", percent],
  recall: ["Recall", percent],
  f1: ["F1", percent],
  average_precision: ["AP", percent],
  auc: ["AUC", percent],
  mae: ["Mean absolute error", number],
  rmse: ["RMS error", number],
  r2: ["R²", number],
};

export function targetCards({ classes, left_out }) {
  const [curves, clouds] = [classes.filter((one) => one.curve), classes.filter((one) => one.points?.length)];
  const columns = Object.entries(COLUMNS).filter(([key]) => classes.some((one) => one[key] != null));
  const rows = classes
    .slice(0, MOST_ROWS)
    .map((one) => [one.name, count(one.count), ...columns.map(([key, [, write]]) => write(one[key]))]);
  const heads = ["Name", ["Samples", "number"], ...columns.map(([, [title]]) => [title, "number"])];
  const plots = (title, about, figures) =>
    figures.length > 0 && card(title, h("p.muted.small", about), h("div.plots", figures));
  return h(
    "div.stack",
    plots("Precision and recall", "The dot is at the label's threshold.", curves.map(curve)),
    plots("Predicted against true", "A right prediction lies on the diagonal.", clouds.map(cloud)),
    card(
      "Outputs",
      left_out.length > 0 && h("p.muted.small", `With no sample, and so in no mean: ${left_out.join(", ")}.`),
      h("div.tall", table("Outputs", heads, rows)),
    ),
  );
}

function curve({ name, curve: points, threshold, recall, precision, average_precision }) {
  const steps = [[0, points[0][1]], ...points].map(([x, y], n) => `${n ? "L" : "M"}${at(x, y).join(" ")}`);
  const marks = [shape("path", { d: steps.join(""), class: "line" }), precision != null && dot(recall, precision, 4)];
  const about = `AP ${percent(average_precision)}, threshold ${number(threshold)}`;
  return plot(name, about, marks, "recall, 0 to 1", "precision, 0 to 1");
}

function cloud({ name, points, mae }) {
  const [low, high] = [Math.min(...points.flat()), Math.max(...points.flat())];
  const share = (value) => (high > low ? (value - low) / (high - low) : 0.5);
  const diagonal = shape("path", { d: `M${at(0, 0).join(" ")}L${at(1, 1).join(" ")}`, class: "frame" });
  const marks = [diagonal, ...points.map(([x, y]) => dot(share(x), share(y), 1.8))];
  return plot(name, `off by ${number(mae)} on average`, marks, `true, ${number(low)} to ${number(high)}`, "predicted");
}

const at = (x, y) => [LEFT + x * SIDE, TOP + (1 - y) * SIDE].map((value) => value.toFixed(1));
const dot = (x, y, r) => shape("circle", { cx: at(x, y)[0], cy: at(x, y)[1], r, class: r > 2 ? "mark" : "sample" });

function plot(name, about, marks, across, up) {
  const middle = SIDE / 2;
  const picture = shape(
    "svg",
    { viewBox: `0 0 ${LEFT + SIDE + TOP} ${TOP + SIDE + LEFT + 2}`, role: "img", "aria-label": `${name}: ${about}` },
    shape("rect", { x: LEFT, y: TOP, width: SIDE, height: SIDE, class: "frame" }),
    shape("text", { x: LEFT + middle, y: TOP + SIDE + LEFT - 1 }, across),
    shape("text", { transform: `translate(8 ${TOP + middle}) rotate(-90)` }, up),
    ...marks.filter(Boolean),
  );
  return h("figure", picture, h("figcaption.small.breaks", h("strong", name), h("div.muted", about)));
}

function shape(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const pair of Object.entries(attributes)) element.setAttribute(...pair);
  element.append(...children);
  return element;
}
