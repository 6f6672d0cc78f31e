// The list of a run's contracts.

import { fill, h } from "./dom.js";
import { count, duration } from "./format.js";
import { badge, card, choices, empty } from "./parts.js";
import { virtualList } from "./virtual.js";

const FILTERS = {
  All: null,
  Open: ["pending", "running", "observed", "stale"],
  Failed: ["failed", "inconclusive", "blocked", "cancelled"],
  Verified: ["verified"],
};

// What needs a look comes first.
const RANKS = { failed: 0, inconclusive: 0, running: 1, observed: 1 };
const rank = ({ row }) => RANKS[row.status] ?? 2;

// Why a pending contract has not started.
export function holdUp(waits, rows) {
  return waits?.find((wait) => FILTERS.Open.includes(rows[wait.on]?.status))?.reason;
}

export function contractList(run) {
  let [filter, graph] = [null, null];
  const search = h("input", { type: "search", placeholder: "Filter", "aria-label": "Filter contracts", oninput: show });
  const nothing = h("div");
  const list = virtualList({ label: "Contracts", height: 44, render });

  function render({ row, position, wait }) {
    const note = wait ?? row.reason ?? (row.attempts > 1 ? count(row.attempts, "attempt") : "");
    return h(
      "a.row.contract-row",
      { href: run.link(position) },
      h("span", badge(row.status)),
      h("span.cut", { title: note }, h("code", row.id), h("span.faint", note)),
      h("span.faint.right.wide", row.seconds === null ? "" : duration(row.seconds)),
    );
  }

  function show() {
    const { rows, report } = run.overview;
    const asked = new Set(report.questions.filter((one) => one.open).map((one) => one.contract));
    const waitOf = (row, position) =>
      asked.has(row.id) ? "waits for an answer" : holdUp(graph?.waits[position], rows);
    const text = search.value.toLowerCase();
    const found = rows
      .map((row, position) => ({ row, position, wait: row.status === "pending" ? waitOf(row, position) : null }))
      .filter(({ row }) => (!filter || filter.includes(row.status)) && (!text || row.id.toLowerCase().includes(text)));
    list.show(found.sort((one, other) => rank(one) - rank(other)));
    fill(
      nothing,
      !found.length && (rows.length ? empty("No such contracts", "Try another filter.") : empty("No contracts yet")),
    );
  }

  const choose = (name) => {
    filter = FILTERS[name];
    show();
  };
  return {
    node: card("Contracts", h(".buttons", search, choices("Status", Object.keys(FILTERS), choose)), list.node, nothing),
    update({ rows }) {
      show();
      if (graph?.waits.length !== rows.length && rows.some((row) => row.status === "pending")) {
        run
          .graph()
          .then((found) => (graph = found))
          .then(show, () => {});
      }
    },
  };
}
