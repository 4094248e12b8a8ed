// Numbers, sizes and times as people read them. What is missing is a dash.

const NONE = "–";
const known =
  (write) =>
  (value, ...rest) =>
    value == null ? NONE : write(value, ...rest);

export const count = known((value) => Math.round(value).toLocaleString("en"));
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const percent = known((share) => `${(100 * share).toFixed(1)}%`);
export const compact = known((value) => value.toLocaleString("en", { notation: "compact", maximumFractionDigits: 2 }));

export const number = known((value) => {
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-3 || size >= 1e7)) return Number(value.toPrecision(3)).toExponential().replace("+", "");
  return size >= 1000 ? count(value) : String(Number(value.toPrecision(4)));
});

export const bytes = known((size) => {
  const power = Math.min(Math.floor(Math.log2(Math.max(size, 1)) / 10), 4);
  const scaled = size / 1024 ** power;
  return `${scaled.toFixed(power && scaled < 100 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
});

export const duration = known((seconds) => {
  const whole = Math.max(Math.round(seconds), 0);
  const parts = [
    [whole / 86400, "d"],
    [(whole / 3600) % 24, "h"],
    [(whole / 60) % 60, "min"],
    [whole % 60, "s"],
  ];
  const largest = parts.findIndex(([amount]) => amount >= 1);
  const shown = parts.slice(largest, largest + 2).filter(([amount]) => amount >= 1);
  return shown.map(([amount, unit]) => `${Math.floor(amount)} ${unit}`).join(" ") || "0 s";
});

export const milliseconds = known((seconds) => `${Number((1000 * seconds).toPrecision(3)).toLocaleString("en")} ms`);
export const moment = known((time) => new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" }));

export const ago = known((time) => {
  const seconds = (Date.now() - new Date(time)) / 1000;
  return seconds < 60 ? "just now" : `${duration(seconds).split(" ", 2).join(" ")} ago`;
});

/** The coordinator's messages start in lower case and have no full stop. One that starts with a key stays so. */
export function sentence(text) {
  const capital = /^[a-z]+[ ,]/.test(text) ? text[0].toUpperCase() + text.slice(1) : text;
  return /[.?!]$/.test(capital) ? capital : `${capital}.`;
}
