// How many contracts were verified as time went on.

import { surface, ticks } from "./canvas.js";
import { h } from "./dom.js";
import { endOf } from "./findings.js";
import { compact } from "./format.js";
import { card } from "./parts.js";

export function curve(run) {
  function paint(pen, width, height, colours) {
    const { report, rows } = run.overview;
    const [left, top, right, bottom] = [34, 8, width - 14, height - 22];
    const [length, most] = [Math.max(endOf(run.overview) - report.started, 0.01), Math.max(rows.length, 1)];
    const x = (seconds) => left + (seconds / length) * (right - left);
    const y = (verified) => bottom - (verified / most) * (bottom - top);
    for (const level of new Set([0, Math.round(most / 2), most])) {
      Object.assign(pen, { fillStyle: colours.line }).fillRect(left, Math.round(y(level)), right - left, 1);
      Object.assign(pen, { fillStyle: colours.faint, textAlign: "right" }).fillText(compact(level), left - 8, y(level));
    }
    pen.textAlign = "center";
    for (const [seconds, label] of ticks(0, length, width / 70)) pen.fillText(label, x(seconds), height - 8);
    let last = 0;
    pen.beginPath();
    pen.moveTo(left, bottom);
    // One step for each pixel, however many contracts landed within it.
    for (const [at, verified] of new Map(report.progress.map(([at, n]) => [Math.round(x(at - report.started)), n]))) {
      pen.lineTo(at, y(last));
      pen.lineTo(at, y((last = verified)));
    }
    pen.lineTo(right, y(last));
    Object.assign(pen, { strokeStyle: colours.good, lineWidth: 2, lineJoin: "round" }).stroke();
    pen.lineTo(right, bottom);
    Object.assign(pen, { fillStyle: colours.good, globalAlpha: 0.12 }).fill();
  }

  const { node, redraw } = surface(
    { "aria-label": "Verified contracts over time", style: { height: "160px" } },
    paint,
    run.signal,
  );
  return { node: card("Verified over time", null, h(".inset", node)), update: redraw };
}
