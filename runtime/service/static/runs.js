// The list of runs.

import { get } from "./api.js";
import { fill, h, onChange, pause } from "./dom.js";
import { ago, duration, lastPart, moment, number } from "./format.js";
import { badge, choices, empty, icon, meter, notice, statusOf } from "./parts.js";
import { newRun } from "./submit.js";
import { virtualList } from "./virtual.js";

const PAGE = 100;

function row(run) {
  const where = [lastPart(run.project), run.run_id, run.applied && "applied"].filter(Boolean).join(" · ");
  return h(
    "a.row.run-row",
    { href: `#/runs/${run.run_id}` },
    h("span", badge(statusOf(run))),
    h("span.two-lines", h("strong", run.title || "Untitled run"), h("small", { title: run.project }, where)),
    h(
      "span.progress",
      meter(run.verified, run.failed, run.contracts),
      h("small", run.contracts ? `${number(run.verified)} / ${number(run.contracts)}` : "–"),
    ),
    h("span.faint.wide", { title: moment(run.started) }, run.age),
    h("span.faint.wide.right", run.finished ? duration(run.finished - run.started) : ""),
  );
}

export function runsView(signal) {
  let [runs, next, filter, isLoading] = [[], null, "", false];
  const list = virtualList({ label: "Runs", height: 60, render: row, nearEnd: more });
  const problem = h("div");
  const showProblem = onChange(problem, (text) => notice("bad", text));
  const nothing = h("div", h("p.loading", "Loading…"));

  function show() {
    list.show(runs.map((run) => ({ ...run, age: ago(run.started) })));
    const hint = ["Start one here, or with ", h("code", "mea run plan.toml"), "."];
    fill(nothing, !runs.length && (filter ? empty("No such runs", "Try another filter.") : empty("No runs yet", hint)));
  }

  async function load(query, take) {
    const asked = filter;
    try {
      const page = await get(`runs?${query}${asked}`, signal);
      if (asked !== filter) return;
      take(page);
      showProblem(null);
      show();
    } catch (error) {
      showProblem(error.message);
    }
  }

  function refresh() {
    return load(`limit=${Math.min(1000, Math.max(PAGE, runs.length))}`, (page) => {
      const older = page.next ? runs.filter((run) => run.run_id < page.next) : [];
      [runs, next] = [[...page.runs, ...older], older.length ? next : page.next];
    });
  }

  async function more() {
    if (!next || isLoading) return;
    isLoading = true;
    const before = next;
    await load(`limit=${PAGE}&before=${before}`, (page) => {
      [runs, next] = [[...runs.filter((run) => run.run_id >= before), ...page.runs], page.next];
    });
    isLoading = false;
  }

  function choose(name) {
    [runs, next, filter] = [[], null, name === "All" ? "" : `&status=${name.toLowerCase()}`];
    refresh();
  }

  (async () => {
    while (!signal.aborted) {
      if (!document.hidden || !runs.length) await refresh();
      await pause(2);
    }
  })();

  const filters = choices("Status", ["All", "Running", "Waiting", "Failed", "Completed"], choose);
  const headings = [h("span", "Status"), h("span", "Run"), h("span", "Verified"), h("span.wide", "Started")];
  return {
    node: h(
      ".stack",
      h("header.page", h("h1", "Runs"), h("button.primary", { onclick: newRun }, icon("plus"), "New run")),
      problem,
      h(
        "section.card.runs",
        h("header", filters),
        h(".row.run-row.heading", headings, h("span.wide.right", "Took")),
        list.node,
        nothing,
      ),
    ),
  };
}
