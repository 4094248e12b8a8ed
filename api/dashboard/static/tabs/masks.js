// Masks over their image, with a legend. A drawing is {image, masks, legend}, as `scoring/overlays.py` makes it.
// That of a scan also has `slices`, each {number, image, masks}, of its `depth`.

import { h } from "../dom.js";
import { percent } from "../format.js";
import { action, button, table } from "../widgets.js";

const TITLES = { truth: "True", predicted: "Predicted", wrong: "Wrong pixels" };
const OPACITY = 0.55;
const SAVED = { side: 512, gap: 12, line: 24 }; // in pixels

const labelOf = (name, colour) => (colour ? name : `${name} (not coloured)`);
const swatch = ({ name, colour }) =>
  h("span.swatched.outlined.breaks", { style: { "--colour": colour ?? "none" } }, labelOf(name, colour));

/** The classes that occur in any of the drawings. */
export function legendOf(drawings) {
  const entries = new Map(drawings.flatMap(({ legend }) => legend.map((entry) => [entry.index, entry])));
  const items = [...entries.values()].sort((a, b) => a.index - b.index).map((entry) => h("li", swatch(entry)));
  return h("ul.row.plain.small", { "aria-label": "Legend" }, items);
}

/** Side by side, one for each of the `kinds`. */
export function overlays({ image, masks }, kinds, name) {
  const panel = (kind) =>
    h(
      "div",
      h(
        "div.overlay",
        { class: kind },
        h("img", { src: image, alt: "" }),
        h("img", { src: masks[kind], alt: `${TITLES[kind]}: ${name}` }),
      ),
      h("div.small.muted", TITLES[kind]),
    );
  return h("div.overlays", kinds.map(panel));
}

/** All of a drawing, with a slider for the masks' opacity and a button that saves it. */
export function maskViewer(drawing, name, ...buttons) {
  const kinds = Object.keys(drawing.masks);
  const panels = h("div", overlays(drawing, kinds, name));
  let shown = drawing;
  const show = (slice) => {
    shown = { ...drawing, ...slice };
    panels.replaceChildren(overlays(slice, kinds, name));
  };
  const shares = kinds.filter((kind) => kind !== "wrong");
  const oninput = ({ target }) => element.style.setProperty("--opacity", target.value);
  const slider = h("input", { type: "range", max: 1, step: 0.05, value: OPACITY, oninput });
  const save = action(async () => saveFile(await asPicture(shown, +slider.value), `${stemOf(name)}-masks.png`));
  const rows = drawing.legend.map((entry) => [swatch(entry), ...shares.map((kind) => percent(entry[kind]))]);
  const element = h(
    "div.stack",
    panels,
    h("div.row", drawing.slices && pager(drawing, show), h("label.field", "Opacity", slider), button("Save the picture", save), buttons),
    h("div.short", table("Shares of the pixels", ["Class", ...shares.map((kind) => [TITLES[kind], "number"])], rows)),
  );
  return element;
}

/** A slider through a scan's slices. The arrow keys move it by one. */
function pager({ slices, number, depth }, show) {
  const place = h("span.small.muted", { "aria-live": "polite" }, `${number} of ${depth}`);
  const oninput = ({ target }) => {
    const slice = slices[target.value];
    place.textContent = `${slice.number} of ${depth}`;
    show(slice);
  };
  const value = slices.findIndex((slice) => slice.number === number);
  return [h("label.field", "Slice", h("input", { type: "range", max: slices.length - 1, value, oninput })), place];
}

export const stemOf = (name) =>
  name
    .split("/")
    .at(-1)
    .replace(/(\.nii)?\.\w+$/, "");
export const saveFile = (href, name) => h("a", { href, download: name }).click();

/** A PNG's data URL: the overlays in a row, each under its title, and the legend below them. */
async function asPicture({ image, masks, legend }, opacity) {
  const load = async (src) => {
    const picture = h("img", { src });
    await picture.decode();
    return picture;
  };
  const [{ side, gap, line }, photo, canvas] = [SAVED, await load(image), h("canvas")];
  const scale = side / Math.max(photo.width, photo.height);
  const [width, height] = [Math.round(scale * photo.width), Math.round(scale * photo.height)];
  canvas.width = Math.max(gap + Object.keys(masks).length * (width + gap), side);
  canvas.height = line * (1 + legend.length) + height + 2 * gap;
  const pen = canvas.getContext("2d");
  const write = (text, x, y) => Object.assign(pen, { fillStyle: "black" }).fillText(text, x, y + line / 2);
  Object.assign(pen, {
    fillStyle: "white",
    font: "15px sans-serif",
    textBaseline: "middle",
    imageSmoothingEnabled: false,
  });
  pen.fillRect(0, 0, canvas.width, canvas.height);
  for (const [place, [kind, mask]] of Object.entries(masks).entries()) {
    const x = gap + place * (width + gap);
    write(TITLES[kind], x, 0);
    pen.filter = kind === "wrong" ? "grayscale(1)" : "none";
    pen.drawImage(photo, x, line, width, height);
    pen.filter = "none";
    pen.globalAlpha = opacity;
    pen.drawImage(await load(mask), x, line, width, height);
    pen.globalAlpha = 1;
  }
  for (const [place, { name, colour }] of legend.entries()) {
    const y = line * (1 + place) + height + gap;
    const box = [gap, y + line / 4, line / 2, line / 2];
    Object.assign(pen, { fillStyle: colour ?? "white" }).fillRect(...box);
    pen.strokeRect(...box);
    write(labelOf(name, colour), gap + line, y);
  }
  return canvas.toDataURL();
}
