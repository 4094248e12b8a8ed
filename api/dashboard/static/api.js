// Talking to the coordinator. The session is kept in localStorage: a cookie would go to every port of the host.

const BASE = new URL("..", import.meta.url); // with the root path, if there is one
const KEY = `fusefleet.session ${BASE.pathname}`;

export class ApiError extends Error {
  /** Status 0 means that the coordinator could not be reached. */
  constructor(status, problem) {
    super(problem.detail);
    Object.assign(this, { status, errors: problem.errors ?? [] });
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

async function send(method, path, { secret, headers, ...options }) {
  const session = localStorage.getItem(KEY);
  let status = 0;
  let text = "";
  try {
    const response = await fetch(url(path), { method, headers: { ...authorization(secret), ...headers }, ...options });
    [text, status] = [await response.text(), response.status];
  } catch (error) {
    if (options.signal?.aborted) throw error;
  }
  const error = status >= 200 && status < 300 ? null : refusal(status, text);
  document.getElementById("offline").hidden = error?.status !== 0;
  if (status === 401 && !secret && session && session === localStorage.getItem(KEY)) setSession(null);
  if (error) throw error;
  return text;
}

export async function request(method, path, options = {}) {
  const text = await send(method, path, options);
  return text ? JSON.parse(text) : null;
}

export const get = (path, signal) => request("GET", path, { signal, cache: "no-store" });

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
export function upload(path, file, onProgress, signal) {
  return new Promise((resolve, reject) => {
    const put = new XMLHttpRequest();
    put.open("PUT", url(path));
    put.setRequestHeader("Authorization", authorization().Authorization);
    put.upload.onprogress = (event) => onProgress(event.loaded);
    put.onloadend = () => {
      if (put.status >= 200 && put.status < 300) resolve();
      else reject(signal.aborted ? signal.reason : refusal(put.status, put.responseText));
    };
    signal.addEventListener("abort", () => put.abort());
    put.send(file);
  });
}
