// A few points that are links, placed by CSS.

import { h } from "./dom.js";

/** A point is {x, y, href, label, kind}, with `x` from 0 to 1. A tick is a place and its text. `write` formats a `y`. */
export function scatter({ points, ticks }, write) {
  if (!points.length) return h("p.muted", "No trial has a score yet.");
  const values = points.map((point) => point.y);
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const height = (y) => (high > low ? (y - low) / (high - low) : 0.5);
  const at = (x, y) => ({ "--x": x, "--y": y });
  const dots = points.map(({ x, y, href, label, kind }) => {
    const name = `${label}, ${write(y)}`;
    return h("a.dot", { href, class: kind, title: name, "aria-label": name, style: at(x, height(y)) });
  });
  return [
    h(
      "div.scatter",
      [...new Set([low, (low + high) / 2, high])].map((y) => h("span.level", { style: at(0, height(y)) }, write(y))),
      ticks.map(([x, text]) => h("span.tick", { style: at(x, 0) }, text)),
      dots,
    ),
    points.some((point) => point.kind === "partial") && h("p.muted.small", "A hollow dot is a trial that has not run to its end."),
  ];
}
