// Uploaded data sets.

import { get, request } from "../api.js";
import { h, render } from "../dom.js";
import { filesBelow, filesChosen, tar } from "../folders.js";
import { ago, bytes, count, moment, plural } from "../format.js";
import { badge, isActive, jobLink } from "../jobs.js";
import { poll } from "../poll.js";
import { action, ask, busy, button, dropZone, empty, heading, keyed, problem, table } from "../widgets.js";
import { mayChange, shareButton } from "./sharing.js";
import { isUnderWay, startUpload, underWay } from "./uploads.js";

// Latin letters that are more than a plain letter and an accent.
const SPELT = { ß: "ss", æ: "ae", Æ: "Ae", œ: "oe", Œ: "Oe", ø: "o", Ø: "O", ł: "l", Ł: "L", đ: "d", Đ: "D", ı: "i" };

export function datasetsView(root, signal) {
  let page = { items: [], max_bytes: Infinity };
  const [list, status] = [h("div"), h("div.trouble")];
  const zone = {
    title: "Drop a folder or a file here, or choose a file",
    hint: "A folder of images, a zip or tar of one, or an HDF5, NPZ or safetensors file",
  };
  const onchange = ({ target }) => {
    if (target.files.length) takeFolder(target.files[0].webkitRelativePath.split("/")[0], filesChosen(target.files));
    target.value = ""; // so that the same folder can be chosen again
  };
  const chooser = h("input", { type: "file", webkitdirectory: true, hidden: true, onchange });
  root.append(
    heading(
      "Data sets",
      button("Choose a folder", () => chooser.click(), { class: "for-members" }),
      chooser,
    ),
    h(
      "div.for-members",
      dropZone(zone, takeFile, (entry) => takeFolder(entry.name, filesBelow(entry))),
    ),
    status,
    underWay,
    list,
  );

  const refresh = poll(root, signal, async () => {
    page = await get("/v1/datasets", signal);
    const columns = [
      "Name",
      ["Size", "number"],
      ["Files", "number minor"],
      ["Jobs", "number minor"],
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

  function row({ name, owner, size, files, is_model, jobs, created_at }) {
    const actions = h(
      "div.row.end",
      h("a.button", { href: `#/new/${is_model ? "model" : "data"}/${name}` }, is_model ? "Train it" : "Train on it"),
      mayChange({ owner }) && [
        shareButton(`/v1/datasets/${name}`, name),
        button(
          "Delete",
          action(async () => askToDelete(await get(`/v1/datasets/${name}`), refresh)),
        ),
      ],
    );
    const when = h("span.muted", { title: moment(created_at) }, ago(created_at));
    return keyed(name, [h("strong.breaks", name), bytes(size), count(files), count(jobs.length), when, actions]);
  }

  function takeFile(file) {
    render(status);
    askForName(file.name.replace(/(\.tar)?\.\w+$/i, ""), { title: file.name, body: file }, bytes(file.size));
  }

  async function takeFolder(title, listing) {
    render(status, busy(`Listing the files of ${title}`));
    try {
      const files = await listing;
      if (!files.length) throw new Error("it holds no files");
      render(status);
      const size = files.reduce((sum, [, file]) => sum + file.size, 0);
      askForName(title, { title, body: tar(files) }, `${plural(files.length, "file")}, ${bytes(size)}`);
    } catch (error) {
      render(status, problem({ message: `cannot upload the folder ${title}: ${error.message}` }));
    }
  }

  function askForName(stem, source, extent) {
    const fields = h("label.stack.tight", "Name", h("input", { name: "name", value: nameFor(stem), required: true }));
    ask({ title: "Upload a data set", text: `${source.title}, ${extent}`, fields, verb: "Upload" }, ({ name }) => {
      if (!/^[a-z\d][\w.-]{0,99}$/i.test(name))
        throw new Error(
          "a name has up to 100 letters without accents, digits, `_`, `.` and `-`, and starts with a letter or a digit",
        );
      if (source.body.size > page.max_bytes)
        throw new Error(`this coordinator takes at most ${bytes(page.max_bytes)} now`);
      if (isUnderWay(name)) throw new Error(`an upload called ${name} is under way`);
      return startUpload(name, source, refresh);
    });
  }
}

function nameFor(stem) {
  const plain = [...stem.normalize("NFKD").replace(/\p{M}/gu, "")].map((letter) => SPELT[letter] ?? letter).join("");
  return (
    plain
      .replace(/[^\w.-]+/g, "-")
      .replace(/^[_.-]+|[_.-]+$/g, "")
      .slice(0, 100) || "data"
  );
}

function askToDelete({ name, version, jobs }, refresh) {
  const needing = jobs.filter((job) => isActive(job) || job.state === "paused");
  const [named, consequence] = needing.length
    ? [needing, "It cannot be deleted until these jobs have ended or are cancelled:"]
    : [jobs, "These jobs could then no longer resume, or show pictures of their mistakes:"];
  const items = named.map((job) =>
    h("li.spread", h("span", jobLink(job), " ", h("code.muted", job.id.slice(0, 4))), badge(job)),
  );
  const question = {
    title: "Delete this data set?",
    text: `${name} will be removed from the coordinator. ${jobs.length ? consequence : "No job uses it."}`,
    fields: jobs.length > 0 && h("ul.stack.tight.short.plain", items),
    verb: "Delete",
    danger: true,
  };
  const headers = { "If-Match": `"${version}"` }; // not what somebody else may put in its place meanwhile
  ask(question, () => request("DELETE", `/v1/datasets/${name}`, { headers }).finally(refresh));
}
