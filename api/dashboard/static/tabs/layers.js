// Each layer's output, weights and gradients at one step.

import { get } from "../api.js";
import { h, render } from "../dom.js";
import { count, number } from "../format.js";
import { busy, empty, select, table } from "../widgets.js";

const DECADES = 6; // that the bars span, below the largest norm

export function layersTab(root, signal, job, watch) {
  const [tools, list] = [h("div.row"), h("div")];
  root.append(tools, list);
  let [tensor, step] = ["output", null]; // no step: follow the latest

  const refresh = watch(async ({ spec }) => {
    const reply = await get(`/v1/dashboard/jobs/${job.id}/layers${step === null ? "" : `?step=${step}`}`, signal);
    if (reply.layers.length) draw(reply);
    else if (reply.read < 1) render(list, busy("Reading the events"));
    else if (spec.train.stats_every)
      render(list, empty("No layer statistics yet", `They come every ${count(spec.train.stats_every)} steps.`));
    else {
      const how =
        "Set `train.stats_every: 100` to record the extremes, the mean and the norm of each layer's output, weights and gradients.";
      render(
        list,
        empty(
          "This job records no layer statistics",
          how,
          h("a.button", { href: `#/new/clone/${job.id}` }, "Clone it"),
        ),
      );
    }
    return reply.read < 1;
  });

  function draw(reply) {
    const kinds = [...new Set(reply.layers.flatMap((layer) => Object.keys(layer.tensors)))];
    const oninput = ({ target }) => {
      step = target.value === target.max ? null : reply.steps[target.value];
      refresh();
    };
    const choose = (kind) => {
      tensor = kind;
      draw(reply);
    };
    const slider = {
      type: "range",
      max: reply.steps.length - 1,
      "aria-label": "Step",
      "aria-valuetext": count(reply.step),
      oninput,
    };
    render(
      tools,
      select(
        "Tensor",
        kinds.map((kind) => [kind, kind]),
        tensor,
        choose,
      ),
      h("label.field.grow", "Step", h("input.grow", slider), h("b", count(reply.step))),
    );
    tools.querySelector("input").value = step === null ? slider.max : reply.steps.findLastIndex((own) => own <= step);

    const layers = reply.layers.filter((layer) => layer.tensors[tensor]);
    const largest = Math.max(...layers.map((layer) => layer.tensors[tensor].norm ?? 0));
    const rows = layers.map(({ layer, tensors: { [tensor]: own } }) => {
      const share = own.norm ? Math.max(1 + Math.log10(own.norm / largest) / DECADES, 0.01) : 0;
      const flag = own.norm === null ? "not finite" : own.norm === 0 && "all zero";
      const figures = [own.min, own.mean, own.max, own.norm].map((value) => number(value));
      return [
        h("code", layer),
        ...figures,
        flag ? h("span.error", flag) : h("div.bar", { style: { "--share": share } }),
      ];
    });
    const columns = [
      "Layer",
      ...["Min", "Mean", "Max", "Norm"].map((name) => [name, "number"]),
      ["Norm, on a log scale", "wide minor"],
    ];
    render(list, h("div.card.flush", table("Layer statistics", columns, rows)));
  }
}
