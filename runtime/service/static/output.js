// What commands and agents printed.

import { saved } from "./api.js";
import { fill, h, pause } from "./dom.js";
import { duration, number } from "./format.js";
import { badge, fold, later } from "./parts.js";

const SHOWN = 100_000;

export function ending(ran) {
  return ran.exit_code === null || ran.exit_code === undefined
    ? ran.ending?.replaceAll("_", " ")
    : `exit ${ran.exit_code}`;
}

// A long text is cut to its end, where the verdict is, until the reader asks for it all.
function terminal(text) {
  const node = h("pre.terminal", { tabindex: 0 }, text.slice(-SHOWN));
  const onclick = ({ target }) => {
    fill(node, text);
    target.remove();
  };
  return [
    text.length > SHOWN && h("button", { onclick }, `Show the first ${number(text.length - SHOWN)} characters too`),
    node,
  ];
}

function step(line) {
  let event;
  try {
    event = JSON.parse(line);
  } catch {
    event = { kind: "notice", text: line };
  }
  const label = [event.kind.replace("_", " "), event.tool].filter(Boolean).join(" · ");
  const tone = event.failed || event.kind === "error" ? "bad" : event.kind === "message" ? "busy" : "idle";
  return h(
    `li.${tone}`,
    h("small", label),
    event.kind.startsWith("tool") ? terminal(event.text ?? "") : h("p.prose", event.text),
  );
}

export function outputOf(run, { log, trajectory }) {
  const text = async (digest) => (await run.read(`logs/${digest}`)).text;
  const steps = async () =>
    h("ol.trajectory", { "aria-label": "Trajectory" }, (await text(trajectory)).split("\n").filter(Boolean).map(step));
  if (!log && !trajectory) return h("p.faint", "It printed nothing.");
  return [trajectory && later(steps), log && later(async () => terminal(await text(log)))];
}

export function liveOutput(run, position) {
  const node = h("pre.terminal", { tabindex: 0 }, "It has printed nothing yet.");
  (async () => {
    do {
      const { text } = await run.read(`live?position=${position}`).catch(() => ({}));
      const isAtEnd = node.scrollTop + node.clientHeight >= node.scrollHeight - 4;
      if (text) fill(node, text.slice(-SHOWN));
      if (isAtEnd) node.scrollTop = node.scrollHeight;
      await pause(1);
    } while (node.isConnected && !saved);
  })();
  return node;
}

function ruling({ verdict, criterion, evidence }) {
  return h(".ruling", badge(verdict), h(".wraps", criterion, h("p.faint", evidence)));
}

export function evidenceView(run, evidence) {
  const facts = [evidence.stage, ending(evidence), duration(evidence.finished - evidence.started)];
  const summary = [
    badge(evidence.verdict),
    h("code.grow.wraps", evidence.command),
    h("small.wide", facts.filter(Boolean).join(" · ")),
  ];
  const bound = h("small", `On tree ${evidence.tree.slice(0, 10)}`, evidence.detail && ` · ${evidence.detail}`);
  return fold(summary, evidence.verdict !== "pass", () =>
    h(".stack.tight.inset", evidence.rulings?.map(ruling), outputOf(run, evidence), bound),
  );
}
