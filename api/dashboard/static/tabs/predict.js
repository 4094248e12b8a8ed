// The model, tried on an image.

import { get, request } from "../api.js";
import { h, render } from "../dom.js";
import { percent } from "../format.js";
import { bar, busy, card, dropZone, empty, problem, select } from "../widgets.js";

const TOP = 8;

export function predictTab(root, signal, job, watch) {
  const [chooser, result] = [h("div"), h("div", { "aria-live": "polite" })];
  const zone = dropZone(
    {
      title: "Drop an image here, paste one, or choose a file",
      hint: "JPEG, PNG, TIFF, BMP or WebP",
      accept: "image/*",
    },
    take,
  );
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
    const release = ({ type }) => {
      URL.revokeObjectURL(own.src);
      own.hidden = type === "error"; // few browsers show TIFF
    };
    const own = h("img", { src: URL.createObjectURL(file), alt: file.name, onload: release, onerror: release });
    const show = (content, mask) => {
      const pictures = [own, mask && h("img", { src: `data:image/png;base64,${mask}`, alt: "Predicted mask" })];
      if (mine === turn)
        result.replaceChildren(card("Prediction", h("div.prediction", pictures, h("div.stack.tight.grow", content))));
    };
    show(busy("Loading the model"));
    try {
      const found = await request("POST", `/v1/jobs/${job.id}/predict?checkpoint=${checkpoint}&top=${TOP}`, {
        body: file,
        signal,
      });
      const scores = Object.entries(found.scores).sort((a, b) => b[1] - a[1]); // an object puts keys like `7` in their own order
      const rows = scores.map(([name, score]) =>
        h("div.progress", h("div.spread", h("span", name), percent(score)), bar(score, name)),
      );
      show(
        [
          h("p.verdict", found.label),
          h("p.muted.small", found.mask ? `Shares of the pixels of ${file.name}` : file.name),
          rows,
        ],
        found.mask,
      );
    } catch (error) {
      show(problem(error));
    }
  }
}
