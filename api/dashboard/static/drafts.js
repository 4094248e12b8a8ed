// Specs that were edited and not submitted. Each starting point has its own, for as long as this tab is open.

const KEY = "fusefleet.drafts";

const all = () => new Map(JSON.parse(sessionStorage.getItem(KEY)));

/** A draft is {title, text}. Once sent it has its idempotency `key`, and a `refusal` that the user has yet to see. */
export const readDraft = (origin) => all().get(origin);

/** Pairs of an origin and its draft. */
export const listDrafts = () => [...all()];

/** With no `draft`, it is forgotten. */
export function keepDraft(origin, draft) {
  const drafts = all();
  if (draft) drafts.set(origin, draft);
  else drafts.delete(origin);
  sessionStorage.setItem(KEY, JSON.stringify([...drafts]));
}
