// Charts. Horizontal coordinates are percentages, so they fit any width without scaling their text.

import { h, svg } from "./dom.js";
import { formatCount, formatDay } from "./format.js";

/** @typedef {import("./dom.js").Child} Child */

const [TOP, HEIGHT, MAX_LABELS] = [10, 170, 5];

/**
 * Returns a round, even number that is at least `value`, so that the middle tick is an integer.
 * @param {number} value
 */
function roundUpAxisMaximum(value) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return [1, 2, 4, 6, 8, 10].map((it) => it * unit).find((it) => it >= value && it % 2 === 0) ?? value;
}

/** @param {{day: string, completed: number, failed: number}[]} days */
export function throughputChart(days) {
  const maximum = roundUpAxisMaximum(Math.max(...days.map((it) => it.completed + it.failed)));
  const columnWidth = 100 / days.length;
  const y = (/** @type {number} */ value) => TOP + HEIGHT * (1 - value / maximum);
  const ticks = [0, maximum / 2, maximum];
  const renderColumn = (/** @type {typeof days[0]} */ { day, completed, failed }, /** @type {number} */ index) => {
    const barAttributes = { x: `${(index + 0.2) * columnWidth}%`, width: `${0.6 * columnWidth}%`, rx: 2 };
    const isLabelled = (days.length - 1 - index) % Math.ceil(days.length / MAX_LABELS) === 0;
    return svg("g", {},
      svg("title", {}, `${formatDay(day)}: ${formatCount(completed)} completed, ${formatCount(failed)} failed`),
      svg("rect",
        { class: "hover-area", x: `${index * columnWidth}%`, width: `${columnWidth}%`, y: TOP, height: HEIGHT }),
      svg("rect", { class: "accent", ...barAttributes, y: y(completed), height: y(0) - y(completed) }),
      svg("rect", { class: "error", ...barAttributes, y: y(completed + failed), height: y(0) - y(failed) }),
      isLabelled &&
        svg("text", { x: `${(index + 0.5) * columnWidth}%`, y: y(0) + 20, "text-anchor": "middle" }, formatDay(day)));
  };
  const nonEmptyDays = days.filter((it) => it.completed + it.failed > 0);
  const summary = nonEmptyDays
    .map((it) => `${formatDay(it.day)}: ${it.completed} completed, ${it.failed} failed`)
    .join("; ");
  const compactFormat = new Intl.NumberFormat("en-US", { notation: "compact" });
  return h("div", { class: "columns" },
    svg("svg", { width: "100%", height: TOP + HEIGHT + 26, role: "img", "aria-label": summary },
      ticks.map((tick) => [
        svg("line", { x1: 0, x2: "100%", y1: y(tick), y2: y(tick) }),
        svg("text", { x: -8, y: y(tick) + 4, "text-anchor": "end" }, compactFormat.format(tick)),
      ]),
      days.map(renderColumn)));
}

/** @type {(entries: Record<string, string>) => HTMLElement} */
export const legend = (entries) =>
  h("span", { class: "legend" }, Object.entries(entries).map(([tone, label]) => h("span", { class: tone }, label)));

/**
 * A horizontal bar with coloured spans. `from` and `to` are fractions of its width.
 * @type {(...spans: {from: number, to: number, tone: string}[]) => SVGElement}
 */
export const track = (...spans) =>
  svg("svg", { class: "track", width: "100%", height: 8, "aria-hidden": "true" },
    svg("rect", { class: "track-background", width: "100%", height: 8, rx: 4 }),
    spans.filter(({ from, to }) => to > from).map(({ from, to, tone }) =>
      svg("rect", { class: tone, x: `${from * 100}%`, width: `${(to - from) * 100}%`, height: 8, rx: 4 })));

/**
 * `size` and `unknownSize` only set the bar lengths. The displayed value is `text`.
 * @param {{label: Child, text: Child, size: number, unknownSize?: number}[]} bars
 */
export function barChart(bars, tone = "accent") {
  const maximum = Math.max(...bars.map(({ size, unknownSize = 0 }) => size + unknownSize)) || 1;
  return h("ul", { class: "bars" }, bars.map(({ label, text, size, unknownSize = 0 }) =>
    h("li", {},
      h("span", {}, label),
      h("span", {}, text),
      track(
        { from: 0, to: (size + unknownSize) / maximum, tone: unknownSize ? "warning" : tone },
        { from: 0, to: size / maximum, tone }))));
}
