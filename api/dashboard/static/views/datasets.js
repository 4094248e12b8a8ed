// Uploaded data sets.

import { get, request, upload } from "../api.js";
import { h, render } from "../dom.js";
import { ago, bytes, count, moment, sentence } from "../format.js";
import { poll } from "../poll.js";
import { ask, bar, button, dropZone, empty, heading, keyed, problem, table, toast } from "../widgets.js";

// An upload goes on while the user looks at other views.
const uploads = new Map();
const underWay = h("div.stack.trouble");
addEventListener("beforeunload", (event) => [...uploads.values()].some((one) => !one.error) && event.preventDefault());

export function datasetsView(root, signal) {
  let page = { items: [], max_bytes: Infinity };
  const list = h("div");
  const hint = "A zip or tar with a folder for each class, or an HDF5, NPZ or safetensors file";
  root.append(
    heading("Data sets"),
    dropZone({ title: "Drop a data set here, or choose a file", hint }, askForName),
    underWay,
    list,
  );

  const refresh = poll(root, signal, async () => {
    page = await get("/v1/datasets", signal);
    const columns = [
      "Name",
      ["Size", "number"],
      ["Files", "number minor"],
      ["Uploaded", "number minor"],
      [h("span.unseen", "Actions"), "number"],
    ];
    const none =
      "A spec names an upload as `data: {path: NAME}`. Files in the coordinator's data roots need no upload.";
    render(
      list,
      page.items.length
        ? h("div.card.flush", table("Data sets", columns, page.items.map(row)))
        : empty("No uploads yet", none),
    );
  });

  function row({ name, size, files, created_at }) {
    const question = {
      title: "Delete this data set?",
      text: `${name} will be removed from the coordinator.`,
      verb: "Delete",
      danger: true,
    };
    const remove = () => ask(question, () => request("DELETE", `/v1/datasets/${name}`).then(refresh));
    const actions = h(
      "div.row.end",
      h("a.button", { href: `#/new/data/${name}` }, "Train on it"),
      button("Delete", remove),
    );
    const when = h("span.muted", { title: moment(created_at) }, ago(created_at));
    return keyed(name, [h("strong", name), bytes(size), count(files), when, actions]);
  }

  function askForName(file) {
    const stem = file.name
      .replace(/(\.tar)?\.\w+$/i, "")
      .replace(/[^\w.-]+/g, "-")
      .replace(/^[_.-]+/, "");
    const warning = h("p.error.small", { role: "status" });
    const warn = () =>
      render(warning, page.items.some((one) => one.name === input.value) && "This replaces the upload of that name.");
    const input = h("input", { name: "name", value: stem.slice(0, 100) || "data", required: true, oninput: warn });
    const fields = [h("label.stack.tight", "Name", input), warning];
    warn();
    ask(
      { title: "Upload a data set", text: `${file.name}, ${bytes(file.size)}`, fields, verb: "Upload" },
      ({ name }) => {
        if (!/^[a-z\d][\w.-]{0,99}$/i.test(name))
          throw new Error(
            "a name has up to 100 letters, digits, `_`, `.` and `-`, and starts with a letter or a digit",
          );
        if (file.size > page.max_bytes) throw new Error(`this coordinator takes at most ${bytes(page.max_bytes)} now`);
        if (uploads.has(name) && !uploads.get(name).error) throw new Error(`an upload called ${name} is under way`);
        send(name, file).then(refresh);
      },
    );
  }
}

async function send(name, file) {
  const state = { size: file.size, sent: 0, controller: new AbortController() };
  const advance = (sent) => {
    state.sent = sent;
    drawUploads();
  };
  uploads.set(name, state);
  drawUploads();
  try {
    await upload(`/v1/datasets/${name}`, file, { onProgress: advance, signal: state.controller.signal });
    uploads.delete(name);
    toast(`Uploaded ${name}.`);
  } catch (error) {
    state.error = error;
    if (!underWay.isConnected) toast(`${name} was not uploaded. ${sentence(error.message)}`, "bad");
  }
  drawUploads();
}

function drawUploads() {
  render(
    underWay,
    [...uploads].map(([name, { size, sent, error, controller }]) => {
      const drop = () => {
        uploads.delete(name);
        controller.abort();
        drawUploads();
      };
      const text = sent < size ? `${bytes(sent)} of ${bytes(size)}` : "Unpacking";
      return h(
        "div.card.stack.tight",
        { key: name },
        h("div.spread", h("strong", name), button(error ? "Dismiss" : "Stop", drop)),
        error ? problem(error) : h("div.progress", bar(sent < size ? sent / size : null, `Uploading ${name}`), text),
      );
    }),
  );
}
