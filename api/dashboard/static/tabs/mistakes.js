// An evaluation's worst mistakes, as pictures.

import { h } from "../dom.js";
import { number, percent } from "../format.js";
import { button, card, dialog } from "../widgets.js";
import { legendOf, maskViewer, overlays } from "./masks.js";

/** `drawings` has an image's URL or an overlay for each of `worst`, or null if it cannot be read. It is empty at first. */
export function gallery(worst, drawings, status) {
  if (!worst.length) return card("Worst mistakes", h("p.muted", "None: every validation sample is right."));
  const masked = drawings.filter((drawing) => drawing?.masks);
  const figures = worst.map((mistake, n) => h("figure", picture(mistake.sample, drawings[n]), caption(mistake)));
  return card(
    "Worst mistakes",
    h(
      "div.stack",
      status,
      masked.length > 0 && legendOf(masked),
      h("div.gallery", { class: worst[0].label == null && "pairs" }, figures),
    ),
  );
}

function picture(sample, drawing) {
  if (!drawing) return h("div.placeholder", drawing === null && "Cannot be read");
  if (!drawing.masks) return h("img", { src: drawing, alt: `Sample ${sample}` });
  const open = () => {
    const close = button("Close", () => element.close());
    const element = dialog(`Sample ${sample}`, maskViewer(drawing, sample, close));
    element.classList.add("large");
  };
  const attributes = { class: "bare", "aria-label": `Enlarge sample ${sample}` };
  return button(overlays(drawing, ["truth", "predicted"], sample), open, attributes);
}

function caption({ sample, label, predicted, probability, accuracy, dice, loss }) {
  const name = /^\d+$/.test(sample) ? `#${sample}` : sample.split(/(?<=[/_])/).map((part) => [part, h("wbr")]);
  return h(
    "figcaption.small.breaks",
    label == null
      ? h("strong", `${percent(accuracy)} of its pixels right`)
      : [
          h("div", h("strong", label)),
          h("div", "taken for ", h("span.error", predicted)),
          probability != null && h("div.muted", `${percent(probability)} sure`),
        ],
    h("div.muted", `loss ${number(loss)}`, dice != null && ` · Dice ${percent(dice)}`),
    h("div.muted", name),
  );
}
