// Talking to the coordinator. The session is kept in localStorage: a cookie would go to every port of the host.

const BASE = new URL("..", import.meta.url); // with the root path, if there is one
const KEY = `fusefleet.session ${BASE.pathname}`;

const SILENCE_MS = 4000; // a reading that takes longer puts the banner up
const PATIENCE_MS = 30_000; // and after this long it is given up, since its connection may be dead

export class ApiError extends Error {
  /** Status 0 means that the coordinator could not be reached. */
  constructor(status, problem) {
    super(problem.detail);
    Object.assign(this, { status, code: problem.code, errors: problem.errors ?? [] });
  }
}

export const isSignedIn = () => localStorage.getItem(KEY) !== null;
const url = (path) => new URL(`.${path}`, BASE);
const authorization = (secret = localStorage.getItem(KEY)) => ({ Authorization: `Bearer ${secret}` });

function setSession(session) {
  if (session) localStorage.setItem(KEY, session);
  else localStorage.removeItem(KEY);
  dispatchEvent(new Event("sessionchange"));
}

addEventListener("storage", (event) => event.key === KEY && dispatchEvent(new Event("sessionchange"))); // another tab

function refusal(status, text) {
  try {
    const problem = JSON.parse(text);
    if (problem.detail) return new ApiError(status, problem);
  } catch {
    // Not the coordinator's own answer, but a proxy's or none.
  }
  if (status === 0 || status > 501) return new ApiError(0, { detail: "the coordinator does not answer" });
  return new ApiError(status, { detail: `the request was refused with status ${status}` });
}

/** While the coordinator is silent, the banner is up and the figures look as old as they are. */
function setSilent(isSilent) {
  document.getElementById("offline").hidden = !isSilent;
  document.body.classList.toggle("is-stale", isSilent);
}

async function send(method, path, { secret, headers, ...options }) {
  const session = localStorage.getItem(KEY);
  let status = 0;
  let text = "";
  try {
    const response = await fetch(url(path), { method, headers: { ...authorization(secret), ...headers }, ...options });
    [text, status] = [await response.text(), response.status];
  } catch (error) {
    if (error.name === "AbortError") throw error;
  }
  const error = status >= 200 && status < 300 ? null : refusal(status, text);
  setSilent(error?.status === 0);
  if (status === 401 && !secret && session && session === localStorage.getItem(KEY)) setSession(null);
  if (error) throw error;
  return text;
}

export async function request(method, path, options = {}) {
  const text = await send(method, path, options);
  return text ? JSON.parse(text) : null;
}

/** For what the coordinator answers at once. One that hangs refuses no connection, so only the clock can tell. */
export function get(path, signal) {
  const timer = setTimeout(setSilent, SILENCE_MS, true);
  const limit = AbortSignal.any([AbortSignal.timeout(PATIENCE_MS), ...(signal ? [signal] : [])]);
  return request("GET", path, { signal: limit, cache: "no-store" }).finally(() => clearTimeout(timer));
}

/** `secret` is the token or a one-time code. Neither is kept. */
export async function signIn(secret) {
  if (!/^[ -~]+$/.test(secret)) throw new ApiError(401, { detail: "a token is printable ASCII" });
  setSession((await request("POST", "/v1/dashboard/session", { secret })).session);
}

export async function signOut() {
  try {
    await request("DELETE", "/v1/dashboard/session");
  } finally {
    sessionStorage.clear();
    setSession(null);
  }
}

/** The browser streams the file to disk. With `probe`, one byte goes first: an export is made, or its error shown. */
export async function download(path, { name = "", probe = false } = {}) {
  if (probe) await send("GET", path, { headers: { Range: "bytes=0-0" }, cache: "no-store" });
  const ticket = await request("POST", `/v1/dashboard/tickets?target=${encodeURIComponent(path)}`);
  Object.assign(document.createElement("a"), { href: url(ticket.url), download: name }).click();
}

/** XMLHttpRequest, since fetch cannot tell how much it has sent. */
export function upload(path, file, { headers, onProgress, signal }) {
  return new Promise((resolve, reject) => {
    const put = new XMLHttpRequest();
    put.open("PUT", url(path));
    for (const header of Object.entries({ ...authorization(), ...headers })) put.setRequestHeader(...header);
    put.upload.onprogress = (event) => onProgress(event.loaded);
    put.onloadend = () => {
      if (put.status >= 200 && put.status < 300) resolve();
      else reject(signal.aborted ? signal.reason : refusal(put.status, put.responseText));
    };
    signal.addEventListener("abort", () => put.abort());
    put.send(file);
  });
}
