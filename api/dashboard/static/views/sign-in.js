import { signIn } from "../api.js";
import { h, render } from "../dom.js";
import { problem, prose, setTitle } from "../widgets.js";

/** `refused` is why a link did not sign in. */
export function signInView(root, signal, refused) {
  setTitle("Sign in");
  const trouble = h("div.trouble");
  const complain = (error, message) => render(trouble, problem(error.status === 401 ? { message } : error));
  const token = h("input", { type: "password", autocomplete: "current-password", required: true });
  const onsubmit = (event) => {
    event.preventDefault();
    signIn(token.value.trim()).catch((error) => complain(error, "That is not this coordinator's token."));
  };
  root.append(
    h(
      "form.card.stack.sign-in",
      { onsubmit },
      h("h1", "Sign in"),
      trouble,
      h("p", prose("Open the link that `fusefleet serve` printed, or get a new one from `fusefleet dashboard`.")),
      h("label.stack.tight", "Or paste the token", token),
      h("button.primary", "Sign in"),
      h(
        "p.muted",
        prose("It is `FUSEFLEET_TOKEN`, or the file `token` in the coordinator's home. This browser does not keep it."),
      ),
    ),
  );
  if (refused) complain(refused, "This link has expired, or has been used already.");
  token.focus();
}
