// The end of a rank's log, followed live.

import { download, get } from "../api.js";
import { h, render } from "../dom.js";
import { action, button, select } from "../widgets.js";

const MOST_LINES = 3000;

export function logsTab(root, signal, job, watch) {
  let [rank, offset, isCut] = [0, 0, false];
  const [chooser, note] = [h("div"), h("p.muted.small")];
  const toEnd = () => follow.checked && (pane.scrollTop = pane.scrollHeight);
  const onscroll = () => (follow.checked = pane.scrollHeight - pane.scrollTop - pane.clientHeight < 24);
  const pane = h("div.log", { tabindex: 0, role: "log", "aria-label": "Log", "aria-live": "off", onscroll });
  const follow = h("input", { type: "checkbox", checked: true, onchange: toEnd });
  const sift = (lines) => {
    for (const line of lines) line.hidden = !line.textContent.toLowerCase().includes(search.value.toLowerCase());
    toEnd();
  };
  const search = h("input.grow", {
    type: "search",
    "aria-label": "Filter",
    placeholder: "Filter lines",
    oninput: () => sift(pane.children),
  });
  const save = action(() => download(`/v1/jobs/${job.id}/logs?rank=${rank}`, { name: `${job.id}-rank-${rank}.log` }));
  root.append(h("div.row", chooser, search, h("label.field", follow, "Follow"), button("Download", save)), pane, note);

  function choose(other) {
    [rank, offset, isCut, follow.checked] = [other, 0, false, true];
    pane.replaceChildren();
    refresh();
  }

  const refresh = watch(async () => {
    const asked = `rank=${rank}&offset=${offset}`;
    const reply = await get(`/v1/dashboard/jobs/${job.id}/log?${asked}`, signal);
    if (asked !== `rank=${rank}&offset=${offset}`) return;
    offset = reply.offset;
    if (reply.skipped) pane.replaceChildren();
    const lines = reply.lines.slice(-MOST_LINES).map(asLine);
    pane.append(...lines);
    const most = follow.checked ? MOST_LINES : 5 * MOST_LINES; // lines that somebody is reading stay longer
    isCut ||= reply.skipped || pane.children.length > most || lines.length < reply.lines.length;
    for (let extra = pane.children.length - most; extra > 0; extra--) pane.firstChild.remove();
    sift(lines);
    render(
      chooser,
      select(
        "Rank",
        reply.ranks.map((one) => [one, one]),
        rank,
        choose,
      ),
    );
    render(
      note,
      isCut
        ? "These are the last lines. Download the log for all of them."
        : !offset && "This rank has logged nothing yet.",
    );
  });
}

function asLine(text) {
  const [, time, rest] = text.match(/^([\d-]{10} [\d:]{8} )?(.*)$/s);
  return h("div", { class: /^(error|blowup|Traceback)\b/.test(rest) && "error" }, time && h("span.muted", time), rest);
}
