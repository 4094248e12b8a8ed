// A chart's values as heights. uPlot's own scales give up near 1e17, and a loss that blows up goes far beyond.

/**
 * `to` and `from` turn values into heights and back. `splits` gives the ticks' heights for uPlot.
 * Lines that are `onlyDots` do not stretch the scale: their dots stop at its top.
 */
export function heightsFor(lines, log) {
  const values = lines.flatMap((line) => (line.onlyDots ? [] : (line.max ?? line.mean)));
  const top = Math.max(0, ...values) || Infinity;
  const unit = top < Infinity ? 10 ** Math.floor(Math.log10(top)) : 1;
  const height = log ? (value) => (value > 0 ? Math.log10(value) : null) : (value) => value / unit;
  return {
    to: (value) => (value == null ? null : height(Math.min(value, top))),
    from: (place) => Number((log ? 10 ** place : place * unit).toPrecision(10)),
    splits(low, high, gap) {
      const first = Math.ceil(low / gap);
      const even = Array.from({ length: Math.floor(high / gap + 1e-9) - first + 1 }, (_, n) => (first + n) * gap);
      const round = (place) => Math.log10((10 ** place).toPrecision(gap >= 0.2 ? 1 : gap >= 0.05 ? 2 : 6));
      return log ? even.map(round).filter((place) => place >= low && place <= high) : even;
    },
  };
}
