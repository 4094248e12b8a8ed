// Who is signed in, what they may change, and the dialog that shares. One person alone sees none of it.

import { get, request } from "../api.js";
import { h } from "../dom.js";
import { action, ask, button, toast } from "../widgets.js";

export let me = { name: "admin", role: "admin", is_alone: true };

export async function loadMe() {
  me = await get("/v1/dashboard/me");
  document.getElementById("who").textContent = me.is_alone ? "" : me.name;
  document.body.classList.toggle("is-viewer", me.role === "viewer");
}

export const mayChange = ({ owner }) => me.role === "admin" || (me.role === "member" && owner === me.name);
export const ownerOf = ({ owner }) => owner !== me.name && h("span.muted.small", ` · ${owner}'s`);

/** `path` is that of a job, a sweep or an upload. */
export function shareButton(path, name) {
  const open = async () => {
    const { users } = await get(`${path}/sharing`);
    const question = {
      title: "Share",
      text: `These users can read ${name}, and cannot change it. Leave this empty to keep it private.`,
      fields: h("label.stack.tight", "Users, with commas between, or * for everyone", h("input", { name: "users", value: users.join(", ") })),
      verb: "Share",
    };
    ask(question, async (given) => {
      const body = JSON.stringify({ users: given.users.split(/[\s,]+/).filter(Boolean) });
      const now = await request("PUT", `${path}/sharing`, { body, headers: { "Content-Type": "application/json" } });
      toast(`${name} is shared with ${now.users.join(", ").replace("*", "everyone") || "nobody"}.`);
    });
  };
  return !me.is_alone && button("Share", action(open), { key: "share" });
}
