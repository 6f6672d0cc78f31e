// One contract, in a drawer: its terms, and each attempt with its output, checks and diff.

import { diffView } from "./diff.js";
import { h, onChange } from "./dom.js";
import { duration } from "./format.js";
import { ending, evidenceView, liveOutput, outputOf } from "./output.js";
import { badge, empty, fold, iconButton, later, notice, toneOf } from "./parts.js";

const TERMS = [
  "run",
  "goal",
  "agent",
  "model",
  "writes",
  "reads",
  "shared",
  "criteria",
  "network",
  "secrets",
  "mounts",
];

function terms({ spec, report }) {
  const checks = spec.checks?.map((check) => check.run);
  const given = [...TERMS.map((key) => [key, spec[key]]), ["checks", checks], ["needs", report.needs]];
  const entry = ([key, value]) => [
    h("dt", key),
    h(
      "dd",
      [value].flat().map((text) => h("code", text)),
    ),
  ];
  return h("dl.terms", given.filter(([, value]) => value?.length).map(entry));
}

function attemptView(run, { position, report }, attempt) {
  const isLast = attempt === report.attempts.at(-1);
  const isLive = isLast && report.status === "running" && !attempt.finished;
  const took = attempt.finished && duration(attempt.finished - attempt.started);
  const facts = [
    attempt.reused && `reused from ${attempt.reused}`,
    attempt.node !== "local" && attempt.node,
    ending(attempt),
    took,
  ];
  const summary = [
    h("strong", `Attempt ${attempt.number}`),
    badge(isLast && !attempt.cause ? report.status : "failed"),
    h("small.grow.right", facts.filter(Boolean).join(" · ")),
  ];
  const diff = async () => diffView(await run.read(`diff?position=${position}&attempt=${attempt.number}`));
  return fold(summary, isLast, () =>
    h(
      ".stack.tight.inset",
      attempt.reason !== report.reason && notice("bad", attempt.reason),
      notice("warn", attempt.refused?.length ? `It was not allowed to reach ${attempt.refused.join(", ")}.` : null),
      notice("warn", attempt.dropped.length ? `Ignored paths never land: ${attempt.dropped.join(", ")}` : null),
      h("h3", "Executor"),
      isLive ? liveOutput(run, position) : outputOf(run, attempt),
      attempt.evidence.length > 0 && [h("h3", "Audit"), attempt.evidence.map((one) => evidenceView(run, one))],
      attempt.finished && [h("h3", "Change"), later(diff)],
    ),
  );
}

function waiting(run, position) {
  return later(async () => {
    const waits = (await run.graph()).waits[position] ?? [];
    const line = ({ on, reason }) => h("a.wait", { href: run.link(on) }, badge(run.overview.rows[on].status), reason);
    return waits.length
      ? h(".stack.tight", h("h3", "Waits for"), waits.map(line))
      : empty("Not started", "No other contract holds it up.");
  });
}

function details(run, detail) {
  const { report } = detail;
  return [
    notice(toneOf(report.status), report.reason),
    terms(detail),
    report.attempts.length
      ? report.attempts.toReversed().map((one) => attemptView(run, detail, one))
      : waiting(run, detail.position),
    report.evidence.length > 0 && [h("h3", "On the final tree"), report.evidence.map((one) => evidenceView(run, one))],
  ];
}

export function contractDrawer(run) {
  let shown = null;
  const [title, body] = [h(".title"), h(".stack.drawer-body")];
  const showTitle = onChange(title, (id, status) => [h("h2.mono", id), status && badge(status)]);
  const showBody = onChange(body, (detail, problem) =>
    detail ? details(run, detail) : (notice("bad", problem) ?? h("p.loading", "Loading…")),
  );
  const onclose = () => {
    if (shown !== null && !dialog.open) location.hash = run.link(null);
  };
  const onclick = (event) => event.target === dialog && dialog.close();
  const header = h(
    "header",
    title,
    iconButton("bad", "Close", () => dialog.close()),
  );
  const dialog = h("dialog.drawer", { "aria-label": "Contract", onclose, onclick }, h("div", header, body));

  async function show(position) {
    const isNew = position !== shown;
    if (isNew) showBody(null, null);
    shown = position;
    if (position === null) return dialog.close();
    const row = run.overview.rows[position];
    showTitle(row?.id ?? "No such contract", row?.status);
    if (!dialog.isConnected) document.body.append(dialog);
    // The event of a closing comes a frame late, and a refresh in between must not undo it.
    if (isNew && !dialog.open) dialog.showModal();
    const found = await run.read(`contract?position=${position}`).then(
      (detail) => [detail, null],
      (error) => [null, error.message],
    );
    if (shown === position) showBody(...found);
  }

  return { show };
}
