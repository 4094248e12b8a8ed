// The checkpoints that are kept, each in every format.

import { download, get } from "../api.js";
import { h, render } from "../dom.js";
import { bytes, count } from "../format.js";
import { metric } from "../jobs.js";
import { METRICS } from "../tasks.js";
import { action, button, empty, keyed, prose, table } from "../widgets.js";

const FORMATS = {
  hdf5: "HDF5",
  onnx: "ONNX",
  onnx_any_size: "Any-size ONNX",
  safetensors: "safetensors",
  text: "Text",
};

export function checkpointsTab(root, signal, { id }, watch) {
  const content = h("div.stack");
  root.append(content);
  watch(async (job) => {
    const shelf = await get(`/v1/dashboard/jobs/${id}/shelf`, signal);
    if (!shelf.length) return render(content, empty("No checkpoints yet", "The first is saved just before step 1."));
    const score = metric(job.spec.checkpoint.best_by)[1];
    const columns = [
      "Checkpoint",
      ["Epoch", "number minor"],
      [score, "number"],
      ["Size", "number minor"],
      ["SHA-256", "minor"],
      ["Download", "number"],
    ];
    render(
      content,
      h("div.card.flush", table("Checkpoints", columns, shelf.map(row))),
      h(
        "p.muted.small",
        prose(
          `HDF5 holds all that is needed to resume. To start another job from this one, set \`model.weights: job:${id}/best\`.`,
        ),
      ),
    );
  });

  function row({ name, epoch, score, best, best_by, size, sha256 }, place) {
    const save = (format) =>
      action(() => download(`/v1/jobs/${id}/checkpoints/${name}?format=${format}`, { probe: true }));
    const buttons = Object.entries(FORMATS).map(([format, label]) =>
      button(label, save(format), { "aria-label": `Download ${name} as ${label}` }),
    );
    return keyed(name, [
      h(
        "div.row",
        h("strong", name),
        best && h("span.badge.succeeded", "best"),
        place === 0 && h("span.badge", "latest"),
      ),
      count(epoch),
      metric(best_by)[2](METRICS[best_by]?.is_error === false ? score : score && -score), // an error is stored negated
      bytes(size),
      h("code", { title: sha256 }, sha256.slice(0, 12)),
      h("div.row.end", buttons),
    ]);
  }
}
