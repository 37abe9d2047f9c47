// Numbers and times, for people. In protobuf's JSON a zero is left out and a
// 64-bit number is a string, which num undoes.

export const num = (value) => Number(value ?? 0);

const whole = new Intl.NumberFormat("en");
const short = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });

export const count = (value) => whole.format(num(value));
export const compact = (value) => short.format(num(value));
export const rate = (value) => `${compact(value)}/s`;
export const plural = (n, noun) => `${count(n)} ${noun}${num(n) === 1 ? "" : "s"}`;

export function bytes(value) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(1, num(value))) / 10), units.length - 1);
  return `${(num(value) / 1024 ** power).toFixed(power ? 1 : 0)} ${units[power]}`;
}

export function span(milliseconds) {
  const s = Math.max(0, Math.round(milliseconds / 1000));
  if (s < 60) return `${s}s`;
  if (s < 3600) return `${Math.floor(s / 60)}m ${s % 60}s`;
  if (s < 86400) return `${Math.floor(s / 3600)}h ${Math.floor(s / 60) % 60}m`;
  return `${Math.floor(s / 86400)}d ${Math.floor(s / 3600) % 24}h`;
}
