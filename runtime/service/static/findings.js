// What a run has found and spent: its figures, requirements, guards, effects and cost.

import { saved } from "./api.js";
import { h, onChange } from "./dom.js";
import { compact, count, dollars, duration, number } from "./format.js";
import { evidenceView } from "./output.js";
import { badge, card, empty, fold, meter, notice, table } from "./parts.js";

// The service's clock, which may differ from the browser's.
export function endOf({ run, report, now, received, spans }) {
  if (run.status === "running" && !run.queued) return now + (saved ? 0 : (performance.now() - received) / 1000);
  return report.finished ?? spans.reduce((last, span) => Math.max(last, span.end ?? span.start), report.started);
}

function tile(label, value, detail) {
  return h(".tile", h("small", label), h("strong", value), h("span.faint", detail));
}

function tiles(overview) {
  const { run, report, rows } = overview;
  const among = (...statuses) => rows.filter((row) => statuses.includes(row.status)).length;
  const [verified, reruns] = [among("verified"), Object.values(report.reruns).reduce((sum, n) => sum + n, 0)];
  const isOpen = ["running", "waiting"].includes(run.status);
  const result = run.applied ? "Applied" : report.branch ? "On a branch" : "Not applied";
  const kept = verified ? (isOpen ? "verified work is held" : "verified work is kept") : "nothing has landed";
  return {
    bar: [verified, run.failed, rows.length],
    rest: [
      isOpen
        ? [
            "In progress",
            number(among("running", "observed")),
            `${number(among("pending", "stale"))} waiting, ${number(run.failed)} failed`,
          ]
        : ["Did not land", number(rows.length - verified), count(reruns, "rerun")],
      ["Time", duration(endOf(overview) - report.started), `in ${report.sandbox} sandboxes`],
      ["Result", result, run.applied ? "in the project's folder" : (report.branch ?? kept)],
    ],
  };
}

export function figures(signal) {
  let last = null;
  const node = h(".part");
  const draw = onChange(node, ({ bar, rest }) => {
    const verified = tile("Verified", [number(bar[0]), h("span.faint", ` / ${number(bar[2])}`)], meter(...bar));
    return h(
      ".card.tiles",
      verified,
      rest.map((one) => tile(...one)),
    );
  });
  const update = (overview) => (last = overview).report && draw(tiles(overview));
  const clock = setInterval(() => last && update(last), 1000);
  signal.addEventListener("abort", () => clearInterval(clock));
  return { node, update };
}

export function spending(cost) {
  const roles = Object.entries(cost).filter(([, one]) => one.calls || one.seconds);
  if (!roles.length)
    return card("Cost", null, h("p.faint.inset", "No agent was used, so nothing was spent on models."));
  const tokens = (one) => `${compact(one.input_tokens)} / ${compact(one.output_tokens)}`;
  const rows = roles.map(([role, one]) => [
    role,
    number(one.calls),
    tokens(one),
    duration(one.seconds),
    one.cost === null ? "–" : dollars(one.cost),
  ]);
  return card("Cost", null, table(["Role", "Calls", "Tokens in / out", "Time", "Cost"], rows));
}

function requirement(run, one) {
  const link = (id) => {
    const position = run.overview.rows.findIndex((row) => row.id === id);
    return h(position < 0 ? "span.chip" : "a.chip", { href: position >= 0 && run.link(position) }, id);
  };
  const summary = [
    badge(one.status),
    h("span.grow.wraps", one.text),
    h("small", one.hard ? "required" : `weight ${one.weight}`),
  ];
  return fold(summary, false, () =>
    h(
      ".stack.inset",
      one.contracts.length ? h(".chips", one.contracts.map(link)) : h("p.faint", "No contract covers it yet."),
      one.evidence.map((evidence) => evidenceView(run, evidence)),
    ),
  );
}

export function requirements(run, task, amendments, reply, required, facts, artifacts) {
  const claims = (title, found) =>
    found.length > 0 &&
    card(
      title,
      null,
      table(
        ["Status", "Statement", "Source"],
        found.map((one) => [badge(one.status), one.text, one.source]),
      ),
    );
  return [
    task &&
      card(
        "Task",
        null,
        h(
          ".stack.tight.inset",
          h("p.prose", task),
          amendments.map((text) => [h("h3", "Amended"), h("p.prose", text)]),
        ),
      ),
    reply && card("Reply", null, h("p.prose.inset", reply)),
    required.length > 0 &&
      card(
        "Requirements",
        null,
        h(
          ".stack.tight.inset",
          required.map((one) => requirement(run, one)),
        ),
      ),
    claims("Facts", facts),
    claims("Artifacts", artifacts),
  ];
}

export function runChecks(run, guards, flaky, effects, questions) {
  const answered = questions.filter((one) => one.answer).map((one) => [one.text, one.answer]);
  const acted = effects.map((one) => [h("code", one.contract), one.kind, number(one.executions), one.outcome]);
  const none = empty("No guard has run on the latest tree", "Each contract's own checks are shown with the contract.");
  return [
    flaky.map((command) => notice("warn", `This check both passed and failed on one tree: ${command}`)),
    card(
      "Guards",
      null,
      guards.length
        ? h(
            ".stack.tight.inset",
            guards.map((one) => evidenceView(run, one)),
          )
        : none,
    ),
    acted.length > 0 && card("Outside effects", null, table(["Contract", "Kind", "Runs", "Outcome"], acted)),
    answered.length > 0 && card("Answers", null, table(["Question", "Answer"], answered)),
  ];
}
