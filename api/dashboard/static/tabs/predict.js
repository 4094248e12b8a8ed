// The model, tried on an image.

import { get, request } from "../api.js";
import { h, render } from "../dom.js";
import { number, percent } from "../format.js";
import { taskOf } from "../jobs.js";
import { bar, busy, button, card, dropZone, empty, facts, problem, select } from "../widgets.js";
import { maskViewer, saveFile, stemOf } from "./masks.js";

const TOP = 8;
const IMAGES = {
  title: "Drop an image here, paste one, or choose a file",
  hint: "JPEG, PNG, TIFF, BMP, WebP, GIF or PNM",
  accept: "image/*",
};
const SCANS = {
  title: "Drop a scan here, or choose a file",
  hint: "NIfTI, NRRD, MetaImage or TIFF",
  accept: ".nii,.gz,.nrrd,.mha,.tif,.tiff",
};

export function predictTab(root, signal, job, watch) {
  const [chooser, result] = [h("div"), h("div", { "aria-live": "polite" })];
  const takesScans = job.spec.data.volumes;
  const zone = dropZone(takesScans ? SCANS : IMAGES, take);
  root.append(chooser, Object.assign(zone, { hidden: true }), result);
  let [checkpoint, image, turn] = ["best", null, 0];
  document.addEventListener("paste", ({ clipboardData: { files } }) => files[0] && !zone.hidden && take(files[0]), {
    signal,
  });

  watch(async () => {
    const names = (await get(`/v1/dashboard/jobs/${job.id}/shelf`, signal)).map((one) => one.name);
    zone.hidden = !names.length;
    const options = [...new Set(["best", "latest", ...names, checkpoint])].map((name) => [name, name]);
    const choose = (name) => {
      checkpoint = name;
      if (image) take(image);
    };
    render(
      chooser,
      names.length
        ? select("Checkpoint", options, checkpoint, choose)
        : empty("No checkpoint yet", "A job can predict once it has started."),
    );
  });

  async function take(file) {
    const mine = ++turn;
    image = file;
    const show = (content) => mine === turn && result.replaceChildren(card("Prediction", content));
    const send = (path) => request("POST", path, { body: file, signal });
    const query = `checkpoint=${checkpoint}`;
    show(beside(file, busy("Loading the model")));
    try {
      if (taskOf(job).per_pixel)
        show(masked(file, await send(`/v1/dashboard/jobs/${job.id}/overlay?${query}`)));
      else if (takesScans)
        show(h("div.stack.tight", scores(file, await send(`/v1/jobs/${job.id}/predict?${query}&top=${TOP}`))));
      else show(explained(file, await send(`/v1/jobs/${job.id}/predict?${query}&top=${TOP}&explain=true`)));
    } catch (error) {
      show(beside(file, problem({ message: `${file.name}: ${error.message}` })));
    }
  }
}

function beside(file, content) {
  const release = ({ type }) => {
    URL.revokeObjectURL(own.src);
    own.hidden = type === "error"; // few browsers show TIFF
  };
  const own = h("img", { src: URL.createObjectURL(file), alt: file.name, onload: release, onerror: release });
  return h("div.prediction", own, h("div.stack.tight.grow", content));
}

function explained(file, found) {
  const map = h("img", { src: `data:image/png;base64,${found.explanation}`, alt: "Where the model looks" });
  const caption = h("figcaption.muted.small", "Where the model looks. Red counts the most.");
  return h("div.stack", beside(file, scores(file, found)), h("figure.activation", map, caption));
}

function scores(file, found) {
  const name = h("p.muted.small.breaks", file.name);
  if (found.values) return [facts(Object.entries(found.values).map(([key, value]) => [key, number(value)])), name];
  const rows = Object.entries(found.scores)
    .sort((a, b) => b[1] - a[1]) // an object puts keys like `7` in their own order
    .map(([name, score]) => h("div.progress", h("div.spread", h("span", name), percent(score)), bar(score, name)));
  return [h("p.verdict", found.label ?? (found.labels.join(", ") || "No label")), name, rows];
}

function masked({ name }, drawing) {
  const save = button("Save the mask", () => saveFile(drawing.file, `${stemOf(name)}-mask${drawing.ending ?? ".png"}`));
  return h("div.stack.segmented", h("p.muted.small.breaks", name), maskViewer(drawing, name, save));
}
