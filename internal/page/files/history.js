// The last few minutes of depth and rate, and their plots.

import { svg } from "./dom.js";
import { num } from "./format.js";

const maxSamples = 150;
const longest = 300_000; // ms that a plot spans at most
const shortest = 20_000; // and at least
const gap = 15_000; // a line breaks where no answer came for this long

const summed = ["queued", "inbox", "deadLetters", "acceptedRate", "deliveredRate", "receivedRate"];

export class History {
  samples = [];

  add(peers, at) {
    const sample = { at, total: {}, peers: new Map() };
    for (const field of summed) sample.total[field] = peers.reduce((sum, p) => sum + num(p[field]), 0);
    for (const p of peers) {
      // Most peers are idle, and cost nothing.
      if (p.queued || p.deliveredRate) sample.peers.set(p.domain, { queued: num(p.queued), deliveredRate: num(p.deliveredRate) });
    }
    this.samples = [...this.samples, sample].filter((s) => at - s.at <= longest).slice(-maxSamples);
  }

  get span() {
    return Math.max(shortest, this.samples.at(-1).at - this.samples[0].at);
  }

  total(field) {
    return this.samples.map((s) => s.total[field]);
  }

  of(domain, field) {
    return this.samples.map((s) => s.peers.get(domain)?.[field] ?? 0);
  }

  // plot draws one value for each sample, from zero up to their peak.
  plot(values, kind) {
    const end = this.samples.at(-1).at;
    const peak = Math.max(...values);
    const runs = [];
    this.samples.forEach(({ at }, i) => {
      if (i === 0 || at - this.samples[i - 1].at > gap) runs.push([]);
      runs.at(-1).push([(100 - (100 * (end - at)) / this.span).toFixed(1), (100 - (100 * values[i]) / (peak || 1)).toFixed(1)]);
    });
    const line = (run) => `M${run[0]}L${run.join(" ")}`;
    return svg(
      "svg",
      { class: `plot ${peak ? kind : "flat"}`, viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": "true" },
      svg("path", { class: "area", d: runs.map((run) => `${line(run)}V100H${run[0][0]}Z`).join("") }),
      svg("path", { class: "line", d: runs.map(line).join("") }),
    );
  }
}
