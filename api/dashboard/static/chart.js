// One chart of lines against steps. uPlot draws them; the legend, the marks and the keys are ours.

import { h, render } from "./dom.js";
import { compact, count, number } from "./format.js";
import { heightsFor } from "./heights.js";

const HEIGHT = 210;
const MARK_PX = 22; // nearer marks become one
const KEYS = {
  "+": [0.5, 0],
  "=": [0.5, 0],
  "-": [2, 0],
  ArrowLeft: [1, -0.25],
  ArrowRight: [1, 0.25],
  0: [Infinity, 0],
};

/** Eight colours that stay apart, on light and on dark. */
export const COLOURS = ["#4472f0", "#e8791d", "#12a383", "#d6459b", "#8b5cf6", "#b59a00", "#1aa7d4", "#8a8f9c"];

/**
 * A line is {label, colour, step, mean}, and may have `min` and `max` for a band, `dots`, `onlyDots`, or a `tag` to
 * follow its label.
 * A mark is {step, label, open}. `onZoom` gets a range of steps, and `onMove` a factor and a shift of the present one.
 */
export function createChart(
  signal,
  { title, format = number, tick = number, fromZero, most = Infinity, onZoom, onMove },
) {
  const [legend, canvas, note, markLayer] = [h("div.legend"), h("div.plot"), h("p.plot-note"), h("div.marks")];
  const element = h("section.card.chart", { "aria-label": title }, h("header", h("h2", title), legend), canvas, note);
  let [plot, shape, view] = [null, "", { lines: [], marks: [] }];

  Object.assign(canvas, {
    tabIndex: 0,
    role: "group",
    ariaLabel: `${title} by step. Keys: + and - zoom, arrows pan, 0 resets.`,
  });
  canvas.ondblclick = () => onMove(...KEYS[0]);
  canvas.onkeydown = (event) => {
    if (!KEYS[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    onMove(...KEYS[event.key]);
  };
  markLayer.onmousedown = (event) => event.stopPropagation(); // or a drag would begin

  const size = () => ({ width: canvas.clientWidth, height: HEIGHT });
  const resizes = new ResizeObserver(() => plot?.setSize(size()));
  resizes.observe(canvas);
  addEventListener("themechange", () => plot?.redraw(false, true), { signal });
  signal.addEventListener("abort", () => {
    resizes.disconnect();
    plot?.destroy();
  });

  /** The values at the pointed step, or else at the chart's right edge. One from another step says so. */
  function drawLegend() {
    const pointer = plot?.cursor.left >= 0 ? plot.posToVal(plot.cursor.left, "x") : null;
    const wanted = pointer ?? view.range[1];
    const candidates = view.lines.filter((line) => !line.onlyDots).map(({ step }) => step[nearest(step, wanted)]);
    const shown = candidates.toSorted((a, b) => Math.abs(a - wanted) - Math.abs(b - wanted))[0];
    const figure = ({ step, mean }) => {
      const place = nearest(step, shown);
      if (pointer !== null && (shown < step[0] || shown > step.at(-1))) return h("b", format(null));
      return [h("b", format(mean[place])), step[place] !== shown && h("span.muted", `at step ${count(step[place])}`)];
    };
    const entries = view.lines.map((line) => {
      const swatch = h("i", { class: line.onlyDots && "dot", style: { color: line.colour } });
      return h(
        "span",
        swatch,
        h("span.label", line.label),
        line.tag && h("code.muted", line.tag),
        !line.onlyDots && figure(line),
      );
    });
    render(legend, pointer !== null && shown !== undefined && h("span.pointed", `step ${count(shown)}`), entries);
  }

  function drawMarks(chart) {
    const groups = [];
    for (const mark of view.marks.toSorted((a, b) => a.step - b.step)) {
      if (mark.step < view.range[0] || mark.step > view.range[1]) continue;
      const x = chart.valToPos(mark.step, "x");
      if (x - groups.at(-1)?.x < MARK_PX) groups.at(-1).more += 1;
      else groups.push({ ...mark, x, more: 0 });
    }
    const buttons = groups.map(({ x, label, open, more }) => {
      const name = more ? `${label}, and ${more} more` : label;
      const attributes = { type: "button", title: name, "aria-label": name, onclick: open, style: { left: `${x}px` } };
      return h("button.mark", attributes, more > 8 ? "9+" : more ? more + 1 : "!");
    });
    render(markLayer, buttons);
  }

  function onSelect(chart) {
    const { left, width } = chart.select;
    if (width < 4) return;
    chart.setSelect({ left: 0, width: 0 }, false);
    onZoom([chart.posToVal(left, "x"), chart.posToVal(left + width, "x")]);
  }

  function create(data) {
    const ink = (property) => () => getComputedStyle(canvas)[property];
    const font = `11px ${getComputedStyle(canvas).fontFamily}`;
    const axis = {
      font,
      stroke: ink("color"),
      grid: { stroke: ink("borderTopColor"), width: 1 },
      ticks: { show: false },
    };
    const incrs = Array.from({ length: 12 }, (_, power) => [1, 2, 5].map((one) => one * 10 ** power)).flat();
    const range = (_, low, high) => {
      const [bottom, top] = low == null ? [0, 1] : uPlot.rangeNum(fromZero ? 0 : low, high, 0.1, true);
      return [bottom, view.heights.from(top) > most ? most / view.heights.from(1) : top];
    };
    const options = {
      ...size(),
      ...seriesOf(view.lines),
      padding: [12, 14, 0, 0],
      legend: { show: false },
      cursor: {
        y: false,
        points: { show: false },
        drag: { setScale: false },
        bind: { dblclick: () => null },
        sync: { key: "steps", filters: { pub: (type) => type === "mousemove" } },
      },
      scales: { x: { time: false, range: () => view.range }, y: { range } },
      axes: [
        {
          ...axis,
          size: 28,
          space: 70,
          incrs,
          values: (_, steps) => steps.map(steps[1] - steps[0] < 1e4 ? count : compact),
        },
        {
          ...axis,
          size: 52,
          space: 32,
          splits: (_, axis, low, high, gap) => view.heights.splits(low, high, gap),
          values: (_, places) => places.map((place) => tick(view.heights.from(place))),
        },
      ],
      hooks: { setCursor: [drawLegend], setSelect: [onSelect], draw: [drawMarks] },
    };
    plot?.destroy();
    plot = new uPlot(options, data, canvas);
    plot.over.append(markLayer);
  }

  /** `whyEmpty` is shown if no line has a point. */
  function draw({ lines, marks = [], range, log = false, whyEmpty }) {
    const present = lines.filter((line) => line.mean?.length);
    view = { lines: present, marks, range, heights: heightsFor(present, log) };
    const fit = (values) => values.map(view.heights.to);
    const tables = view.lines.map(({ step, mean, min, max }) => [step, ...(min ? [max, min, mean] : [mean]).map(fit)]);
    const data = tables.length ? uPlot.join(tables) : [[], []];
    const wanted = JSON.stringify(present.map((line) => [line.colour, line.label, !line.min, hasDots(line)]));
    if (wanted === shape) plot.setData(data);
    else create(data);
    shape = wanted;
    element.classList.toggle("blank", !view.lines.length && !marks.length);
    render(note, whyEmpty);
    drawLegend();
  }

  return { element, draw };
}

const hasDots = (line) => line.onlyDots || line.step.length <= (line.dots ? 40 : 1);

function seriesOf(lines) {
  const [series, bands] = [[{}], []];
  for (const line of lines) {
    const { colour, onlyDots } = line;
    if (line.min) {
      // The outline keeps a spike of one step in sight.
      const edge = () => ({ stroke: `${colour}55`, width: 1, spanGaps: true, points: { show: false } });
      bands.push({ series: [series.length, series.length + 1], fill: `${colour}26` });
      series.push(edge(), edge());
    }
    const points = { show: hasDots(line), size: onlyDots ? 4 : 6, width: 1, fill: colour };
    series.push({ stroke: colour, width: onlyDots ? 0 : 1.75, spanGaps: true, points });
  }
  return { series: lines.length ? series : [{}, {}], bands };
}

function nearest(steps, wanted) {
  const after = steps.findIndex((step) => step >= wanted);
  if (after < 0) return steps.length - 1;
  return after > 0 && wanted - steps[after - 1] < steps[after] - wanted ? after - 1 : after;
}
