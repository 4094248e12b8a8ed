// The entry point: signs in, and shows the view that the address names.

import { isSignedIn, signIn, signOut } from "./api.js";
import { h } from "./dom.js";
import { compareView } from "./views/compare.js";
import { datasetsView } from "./views/datasets.js";
import { hostsView } from "./views/hosts.js";
import { jobView } from "./views/job.js";
import { jobsView } from "./views/jobs.js";
import { loadMe } from "./views/sharing.js";
import { signInView } from "./views/sign-in.js";
import { submitView } from "./views/submit.js";
import { sweepView } from "./views/sweep.js";
import { sweepsView } from "./views/sweeps.js";
import { action, empty } from "./widgets.js";

// The pattern of the path, the view, and its link in the top bar. A view gets its element, a signal that aborts when it
// is left, and the pattern's first group. If it returns a function, that gets the second group, now and as it changes.
const ROUTES = [
  [/^(?:jobs)?$/, jobsView, "#/jobs"],
  [/^jobs\/(\w+)(?:\/(\w+))?$/, jobView, "#/jobs"],
  [/^compare\/(\w+(?:,\w+)*)$/, compareView, "#/jobs"],
  [/^sweeps$/, sweepsView, "#/sweeps"],
  [/^sweeps\/(\w+)$/, sweepView, "#/sweeps"],
  [/^hosts$/, hostsView, "#/hosts"],
  [/^datasets$/, datasetsView, "#/datasets"],
  [/^new(?:\/((?:clone|data|model|recipe)\/[\w.~-]+))?$/, submitView, "#/new"],
  [
    /(?:)/,
    (root) => root.append(empty("No such page", "Check the address.", h("a.button", { href: "#/jobs" }, "Jobs"))),
  ],
];

const main = document.querySelector("main");
let [shown, knowsMe] = [null, false];

function show(view, subject, part) {
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  if (shown?.view !== view || shown.subject !== subject) {
    const [root, controller] = [h("div.stack"), new AbortController()];
    main.replaceChildren(root);
    if (shown) {
      shown.controller.abort();
      main.focus({ preventScroll: true });
      scrollTo(0, 0);
    }
    shown = { view, subject, controller, showPart: view(root, controller.signal, subject) };
  }
  shown.showPart?.(part);
}

async function route() {
  let refused;
  const code = location.hash.match(/^#code=(.*)/)?.[1];
  if (code !== undefined) {
    history.replaceState(null, "", "#/jobs");
    await signIn(code).catch((error) => (refused = error));
  }
  if (isSignedIn() && !knowsMe) knowsMe = await loadMe().then(() => true, () => false);
  document.body.classList.toggle("is-signed-in", isSignedIn());
  if (!isSignedIn()) return show(signInView, refused);
  const path = location.hash.replace(/^#\/?/, "");
  const [pattern, view, home] = ROUTES.find(([pattern]) => pattern.test(path));
  for (const link of document.querySelectorAll("#top nav a")) link.ariaCurrent = link.hash === home ? "page" : null;
  show(view, ...path.match(pattern).slice(1));
}

document.getElementById("skip").onclick = () => main.focus();
document.getElementById("sign-out").onclick = action(signOut);
for (const type of ["dragover", "drop"]) {
  // A file that misses its drop zone would take the page's place.
  addEventListener(type, (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
}
addEventListener("hashchange", route);
addEventListener("sessionchange", () => {
  knowsMe = false;
  route();
});
route();
