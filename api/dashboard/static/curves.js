// The four charts of one job or of several, which zoom together. A zoom asks the coordinator for more detail.

import { get } from "./api.js";
import { COLOURS, createChart } from "./chart.js";
import { h, render } from "./dom.js";
import { compact, count, percent } from "./format.js";
import { isActive, scoreOf, tagOf } from "./jobs.js";
import { busy, button } from "./widgets.js";

const FEWEST_STEPS = 4;

/** `refresh` must lead to a call of `load`. `marksOf` makes the loss chart's marks from the first job's curves. */
export function createCurves(signal, first, { refresh, marksOf = () => [], tools = [] }) {
  let [jobs, replies, zoom, end, log, smoothing] = [[], [], null, 1, false, 1];
  const [score, scoreName, format] = scoreOf(first);
  const share = (value) => `${Number((100 * value).toFixed(2))}%`;
  const chart = (options) => createChart(signal, { onZoom: zoomTo, onMove: move, ...options });
  const charts = {
    loss: chart({ title: "Loss" }),
    score: chart({ title: scoreName, format, ...(format === percent && { tick: share, most: 1 }) }),
    lr: chart({ title: "Learning rate", fromZero: true }),
    pace: chart({ title: "Images a second", fromZero: true, format: count, tick: compact }),
  };
  const status = h("div.zoomed.muted");
  const span = h("span.small");
  const setLog = ({ target }) => {
    log = target.checked;
    draw();
  };
  const setSmoothing = ({ target }) => {
    smoothing = Math.round(Math.max(end / 4, FEWEST_STEPS) ** target.value); // in steps, from 1 to a quarter of the run
    render(span, smoothing > 1 && `over ${count(smoothing)} steps`);
    refresh();
  };
  const toolbar = h(
    "div.row",
    h(
      "div.joined",
      button("+", () => move(0.5, 0), { "aria-label": "Zoom in" }),
      button("−", () => move(2, 0), { "aria-label": "Zoom out" }),
      button("Whole run", () => zoomTo(null)),
    ),
    h("label.field", h("input", { type: "checkbox", onchange: setLog }), "Log loss"),
    h(
      "label.field",
      "Smooth",
      h("input", { type: "range", max: 1, step: 0.02, value: 0, oninput: setSmoothing }),
      span,
    ),
    status,
    tools,
  );

  function zoomTo(range) {
    const width = range && Math.max(range[1] - range[0], FEWEST_STEPS);
    const low = range && Math.max(Math.min((range[0] + range[1] - width) / 2, end - width), 0);
    zoom = range && width < end ? [low, low + width] : null;
    draw(); // at once, from the points at hand
    refresh();
  }

  function move(factor, shift) {
    const [low, high] = zoom ?? [0, end];
    const [middle, half] = [(low + high) / 2 + shift * (high - low), (factor * (high - low)) / 2];
    zoomTo(2 * half < end ? [middle - half, middle + half] : null);
  }

  function lines(kind, field, label, style = {}) {
    return replies.map((reply, n) => {
      const names = jobs.length > 1 ? { label: jobs[n].name, tag: tagOf(jobs[n], jobs) } : { label };
      return smoothed({ ...names, colour: COLOURS[n], step: reply[kind].step, ...reply[kind][field], ...style });
    });
  }

  function draw() {
    if (!replies.length) return;
    const [alone, range] = [jobs.length === 1, zoom ?? [0, end]];
    const whyEmpty = jobs.some(isActive) ? "Waiting for the first step" : "No step was taken";
    const loss = lines("step", "loss", "training");
    if (alone) {
      const { step, loss: undone } = replies[0].step.undone;
      loss.push(...lines("eval", "loss", "validation", { colour: COLOURS[1], dots: true }));
      loss.push({ label: "undone", colour: COLOURS[7], onlyDots: true, step, mean: undone?.max ?? undone?.mean });
    }
    charts.loss.draw({ lines: loss, marks: marksOf(replies[0]), range, log, whyEmpty });
    charts.score.draw({
      lines: lines("eval", score, "validation", { dots: true, ...(alone && { colour: COLOURS[1] }) }),
      range,
      whyEmpty: "No evaluation yet. One follows each epoch, if there is validation data.",
    });
    charts.lr.draw({ lines: lines("step", "lr", ""), range, whyEmpty });
    charts.pace.draw({ lines: lines("step", "images_per_s", ""), range, whyEmpty });
    const read = Math.min(...replies.map((reply) => reply.read));
    const where = zoom
      ? `Steps ${count(zoom[0])} to ${count(zoom[1])}`
      : h("span.minor", "Drag across a chart to zoom");
    render(status, read < 1 ? busy(`Reading the events, ${percent(read)}`) : where);
  }

  /** Gives the coordinator's replies, one for each job. */
  async function load(latest) {
    const query = `?smooth=${smoothing}${zoom ? `&low=${zoom[0]}&high=${zoom[1]}` : ""}`;
    const fresh = await Promise.all(latest.map((job) => get(`/v1/dashboard/jobs/${job.id}/curves${query}`, signal)));
    [jobs, replies] = [latest, fresh];
    grid.classList.toggle("compared", jobs.length > 1);
    const lasts = fresh.flatMap((reply) => [reply.step.end, reply.eval.end, ...reply.blowups.map((one) => one.step)]);
    end = Math.max(1, ...latest.map((job) => job.step), ...lasts);
    draw();
    return fresh;
  }

  const grid = h(
    "div.columns",
    Object.values(charts).map((one) => one.element),
  );
  return { element: h("div.stack", toolbar, grid), load };
}

/** What smoothing hides stays in sight as the band. */
const smoothed = (line) => (line.smooth ? { min: line.mean, max: line.mean, ...line, mean: line.smooth } : line);
