// What each worker did and when. It is one canvas, so that its cost follows the pixels and not the contracts.

import { surface, ticks } from "./canvas.js";
import { fill, h, inert } from "./dom.js";
import { endOf } from "./findings.js";
import { duration, lastPart } from "./format.js";
import { card, iconButton } from "./parts.js";

const [LEFT, RIGHT, AXIS, LANE, MOST_HEIGHT] = [72, 14, 22, 28, 340];
const COLOURS = { manage: "faint", execute: "accent", audit: "audit", merge: "merge", gate: "merge" };

// Puts each job, a list of spans, in the first lane that is free when it starts.
function pack(jobs) {
  const lanes = [];
  for (const spans of jobs.sort((one, other) => one[0].start - other[0].start)) {
    let lane = lanes.find(({ end }) => end <= spans[0].start);
    if (!lane) lanes.push((lane = { spans: [] }));
    lane.spans.push(...spans);
    lane.end = Math.max(...spans.map(({ end }) => end ?? Infinity));
  }
  return lanes.map((lane) => lane.spans);
}

function lanesOf(spans) {
  const [attempts, others] = [[], { manage: [], merge: [], gate: [] }];
  for (const span of spans) {
    if (span.kind === "audit") attempts.at(-1).push(span);
    else if (span.kind === "execute") attempts.push([span]);
    else others[span.kind].push(span);
  }
  const workers = pack(attempts).map((found, at) => ({ name: `Worker ${at + 1}`, spans: found }));
  // Checks that ran together share a lane, so failures are painted last.
  const lane = (name, found) => ({
    name,
    spans: found.sort((one, other) => one.failed - other.failed || one.start - other.start),
  });
  const ifUsed = (name, found) => (found.length ? [lane(name, found)] : []);
  return [
    ...ifUsed("Manager", others.manage),
    ...workers,
    lane("Merge", others.merge),
    ...ifUsed("Final gate", others.gate),
  ];
}

export function timeline(run) {
  let [lanes, zoomed, view, drag] = [[], null, null, null];
  const whole = () => [0, Math.max(endOf(run.overview) - run.overview.report.started, 0.01)];
  const nameOf = (span) => span.label ?? run.overview.rows[span.contract].id;

  function paintSpans(pen, spans, top, colours) {
    const { x, pitch, width } = view;
    const [gap, now] = [pitch > 8 ? pitch * 0.14 : 0, endOf(run.overview)];
    let covered = -1;
    for (const span of spans) {
      const [from, to] = [Math.max(x(span.start), LEFT), Math.min(x(span.end ?? now), width - RIGHT)];
      if (to < from || (to <= covered && !span.failed)) continue;
      const size = Math.max(to - from - (to - from > 4 ? 1 : 0), 1.5);
      covered = from + size;
      pen.fillStyle = colours[span.failed ? "bad" : COLOURS[span.kind]];
      if (size <= 6) {
        pen.fillRect(Math.round(from), Math.round(top + gap), Math.ceil(size), Math.ceil(pitch - 2 * gap));
        continue;
      }
      pen.beginPath();
      pen.roundRect(from, top + gap, size, pitch - 2 * gap, 3);
      pen.fill();
      if (size > 44 && pitch > 18 && span.kind === "execute") {
        const [name, room] = [inert(lastPart(nameOf(span))), Math.floor((size - 12) / 6.2)];
        pen.fillStyle = colours.sunken;
        pen.fillText(
          name.length > room ? `${name.slice(0, room - 1)}…` : name,
          from + 6,
          top + pitch / 2 + 0.5,
          size - 12,
        );
      }
    }
  }

  function paint(pen, width, height, colours) {
    const { started, progress } = run.overview.report;
    const [from, to] = zoomed ?? whole();
    const [scale, pitch] = [(width - LEFT - RIGHT) / (to - from), (height - AXIS) / lanes.length];
    view = { x: (at) => LEFT + (at - started - from) * scale, from, to, scale, pitch, width };
    pen.textAlign = "center";
    for (const [seconds, label] of ticks(from, to, Math.max(4, width / 110))) {
      const at = Math.round(view.x(started + seconds));
      Object.assign(pen, { fillStyle: colours.line }).fillRect(at, 0, 1, height - AXIS);
      Object.assign(pen, { fillStyle: colours.faint }).fillText(label, at, height - 8);
    }
    pen.textAlign = "left";
    const [every, merge] = [Math.ceil(13 / pitch), lanes.findIndex(({ name }) => name === "Merge")];
    lanes.forEach(({ name, spans }, at) => {
      pen.fillStyle = colours.faint;
      if (at === merge || every === 1 || (at % every === 0 && merge - at >= every))
        pen.fillText(name, 0, Math.max((at + 0.5) * pitch, 6));
      paintSpans(pen, spans, at * pitch, colours);
    });
    pen.fillStyle = colours.good;
    for (const at of new Set(progress.slice(1).map(([time]) => Math.round(view.x(time))))) {
      if (at >= LEFT && at <= width - RIGHT) pen.fillRect(at - 1, merge * pitch + 1, 2.5, Math.max(pitch - 2, 3));
    }
    if (run.overview.run.status === "running" && !run.signal.aborted) setTimeout(tick, 100);
  }

  let ticked = 0;
  function tick() {
    if (performance.now() - ticked < 90) return;
    ticked = performance.now();
    redraw();
  }

  function look(from, length) {
    const all = whole()[1];
    const start = Math.min(Math.max(from, 0), all - length);
    zoomed = length >= all ? null : [start, start + length];
    redraw();
  }

  function zoom(factor, share = 0.5) {
    const [from, to] = zoomed ?? whole();
    const length = Math.max((to - from) * factor, 0.01);
    look(from + (to - from - length) * share, length);
  }

  function spanAt({ offsetX, offsetY }) {
    const isUnder = ({ start, end }) => view.x(start) - 1 <= offsetX && offsetX <= view.x(end ?? Infinity) + 1;
    return view && offsetX >= LEFT ? lanes[Math.floor(offsetY / view.pitch)]?.spans.findLast(isUnder) : undefined;
  }

  function onpointermove(event) {
    if (drag && event.buttons && (drag.moved ||= Math.abs(event.offsetX - drag.x) > 3)) {
      look(drag.from + (drag.x - event.offsetX) / view.scale, view.to - view.from);
    }
    const span = spanAt(event);
    tip.hidden = !span;
    node.style.cursor = span && span.contract !== null ? "pointer" : zoomed ? "grab" : "";
    if (!span) return;
    const facts = [
      span.kind,
      span.failed && "failed",
      span.end && duration(span.end - span.start),
      span.node !== "local" && span.node,
    ];
    fill(tip, h("code", nameOf(span)), h("small", facts.filter(Boolean).join(" · ")));
    tip.style.left = `${Math.min(event.offsetX + 24, view.width - tip.offsetWidth)}px`;
    tip.style.top = `${event.offsetY + 32}px`;
  }

  function onclick(event) {
    const contract = spanAt(event)?.contract ?? null;
    if (contract !== null && !drag?.moved) location.hash = run.link(contract);
  }

  function onwheel(event) {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    zoom(
      Math.exp(Math.max(-50, Math.min(50, event.deltaY)) / 100),
      (event.offsetX - LEFT) / (view.width - LEFT - RIGHT),
    );
  }

  function onkeydown({ key }) {
    const way = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (way) look(view.from + (way * (view.to - view.from)) / 4, view.to - view.from);
  }

  const tip = h(".tip", { hidden: true });
  const onpointerdown = (event) => (drag = { x: event.offsetX, from: view.from, moved: false });
  const handlers = {
    onpointermove,
    onpointerdown,
    onpointerleave: () => (tip.hidden = true),
    onclick,
    onwheel,
    onkeydown,
  };
  const label = "Timeline of workers. The list of contracts has the same facts.";
  const { node, redraw } = surface({ "aria-label": label, tabindex: 0, ...handlers }, paint, run.signal);
  const keys = ["execute", "audit", "merge", "landed", "failed"].map((kind) => h(`span.key.key-${kind}`, kind));
  const zooms = [
    iconButton("minus", "Zoom out", () => zoom(2)),
    iconButton("plus", "Zoom in", () => zoom(0.5)),
    iconButton("fit", "Show all", () => zoom(Infinity, 0)),
  ];
  return {
    node: card("Timeline", h(".buttons", h(".legend", keys), h(".zooms", zooms)), h(".inset.timeline", node, tip)),
    update({ spans }) {
      lanes = lanesOf(spans);
      node.style.height = `${Math.min(lanes.length * LANE, MOST_HEIGHT) + AXIS}px`;
      redraw();
    },
  };
}
