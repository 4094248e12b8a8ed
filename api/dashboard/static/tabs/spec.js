// A job's spec, with every default filled in.

import { get } from "../api.js";
import { h, render } from "../dom.js";
import { listing } from "../editor.js";

export function specTab(root, signal, job, watch) {
  const lines = h("div.listing");
  root.append(h("div.editor", { tabindex: 0, role: "region", "aria-label": "Spec" }, lines));
  watch(async () => render(lines, listing((await get(`/v1/dashboard/jobs/${job.id}/spec`, signal)).text.trimEnd())));
}
