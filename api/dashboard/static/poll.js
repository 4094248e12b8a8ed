// Keeping a view up to date.

import { h, render } from "./dom.js";
import { problem } from "./widgets.js";

const PAUSE_MS = 1500;

/**
 * Calls `work` now and then again and again, never twice at once, while the tab is visible and until `signal` aborts.
 * `work` is told whether the call was asked for, and returns true to be called again at once.
 * Its errors are shown at the top of `root`. The function that is returned asks for a call.
 */
export function poll(root, signal, work) {
  const trouble = h("div.trouble");
  root.prepend(trouble);
  let asked = true;
  let wake = () => {};
  document.addEventListener("visibilitychange", () => wake(), { signal });
  queueMicrotask(async () => {
    while (!signal.aborted) {
      const wasAsked = asked;
      asked = false;
      try {
        if (wasAsked || !document.hidden) {
          if ((await work(wasAsked)) === true) asked = true;
          render(trouble);
        }
      } catch (error) {
        if (signal.aborted) return;
        if (error.status === undefined) reportError(error); // a fault of ours
        render(trouble, error.status !== 0 && problem(error)); // the banner says when there is no answer
      }
      if (!asked) await new Promise((resolve) => setTimeout((wake = resolve), PAUSE_MS));
    }
  });
  return () => {
    asked = true;
    wake();
  };
}
