// The confusion matrix: a table for a few classes, and a picture for many. A cell's shade is its share of its row.

import { h, render } from "../dom.js";
import { compact, count, percent } from "../format.js";

const MOST_IN_TABLE = 24;
const [RIGHT, WRONG] = ["68 114 240", "229 72 77"];

export function confusionMatrix(classes, matrix) {
  const cells = classes.map((truth) =>
    classes.map((guess) => {
      const found = matrix[truth.index][guess.index];
      const share = found / (truth.count || 1);
      const shade = `rgb(${truth === guess ? RIGHT : WRONG} / ${found ? 0.1 + 0.6 * Math.sqrt(share) : 0})`; // rare mistakes show too
      return { found, shade, say: () => `${truth.name} taken for ${guess.name}: ${count(found)} (${percent(share)})` };
    }),
  );
  const draw = classes.length <= MOST_IN_TABLE ? asTable : asPicture;
  return [h("p.muted.small", "Rows are true classes, and columns are predictions."), draw(classes, cells)];
}

function asTable(classes, cells) {
  const name = (scope, one) => h("th", { scope, title: one.name }, h("span", one.name));
  const cell = ({ found, shade, say }) =>
    h(
      "td",
      { title: say(), class: !found && "zero", style: { background: shade } },
      found < 1e4 ? found : compact(+found.toPrecision(2)),
    );
  return h(
    "div.scrolls",
    h(
      "table.matrix",
      { "aria-label": "Confusion matrix" },
      h(
        "thead",
        h(
          "tr",
          h("td"),
          classes.map((one) => name("col", one)),
        ),
      ),
      h(
        "tbody",
        cells.map((row, n) => h("tr", name("row", classes[n]), row.map(cell))),
      ),
    ),
  );
}

function asPicture(classes, cells) {
  const side = classes.length;
  const readout = h("p.small", "Point at a cell to read it.");
  const onpointermove = ({ offsetX, offsetY }) => {
    const [row, column] = [offsetY, offsetX].map((offset) => Math.floor((offset * side) / canvas.clientWidth));
    if (cells[row]?.[column]) render(readout, cells[row][column].say());
  };
  const canvas = h("canvas.matrix", {
    width: side,
    height: side,
    role: "img",
    "aria-label": "Confusion matrix",
    onpointermove,
  });
  const context = canvas.getContext("2d");
  cells.forEach((row, y) =>
    row.forEach(({ found, shade }, x) => {
      context.fillStyle = shade;
      if (found) context.fillRect(x, y, 1, 1);
    }),
  );
  return [canvas, readout];
}
