// One run: its heading, its tabs, and keeping them up to date.

import { follow, read, saved } from "./api.js";
import { contractDrawer } from "./contract.js";
import { contractList } from "./contracts.js";
import { controls, questions } from "./controls.js";
import { curve } from "./curve.js";
import { diffView } from "./diff.js";
import { fill, h, onChange, pause } from "./dom.js";
import { figures, requirements, runChecks, spending } from "./findings.js";
import { moment } from "./format.js";
import { graphView } from "./graph.js";
import { badge, card, empty, later, notice, statusOf, toneOf } from "./parts.js";
import { timeline } from "./timeline.js";

const TABS = { overview: "Overview", graph: "Graph", evidence: "Evidence", changes: "Changes" };

function part(render, select) {
  const node = h(".part");
  const draw = onChange(node, render);
  return { node, update: (overview) => draw(...select(overview)) };
}

function heading(title, status, project, started) {
  return [
    h(".title", h("h1", title || "Untitled run"), badge(status)),
    h("p.faint", h("code", project), ` · ${moment(started)}`),
  ];
}

function why({ run, report }) {
  if (run.error) return ["bad", run.error];
  const isNews = !["running", "waiting"].includes(run.status);
  const interrupted = run.status === "interrupted" && "Its process is gone. Resuming redoes no verified work.";
  return [toneOf(run.status), isNews && (report?.reason ?? interrupted)];
}

function overviewTab(run) {
  const [time, progress, list, cost] = [
    timeline(run),
    curve(run),
    contractList(run),
    part(spending, ({ report }) => [report.cost]),
  ];
  return {
    node: h(".stack", time.node, h(".split", list.node, h(".stack", progress.node, cost.node))),
    update: (overview) => [time, progress, list, cost].forEach((one) => one.update(overview)),
  };
}

function tabFor(name, run) {
  if (name === "graph") return graphView(run);
  if (name === "changes") {
    const changes = () =>
      card(
        "Changes that landed",
        null,
        h(
          ".inset",
          later(async () => diffView(await run.read("diff"))),
        ),
      );
    return part(changes, ({ report }) => [report.tree]);
  }
  if (name === "overview") return overviewTab(run);
  const parts = [
    part(
      (...found) => requirements(run, ...found),
      ({ report: r }) => [r.task, r.amendments, r.reply, r.requirements, r.facts, r.artifacts],
    ),
    part(
      (...found) => runChecks(run, ...found),
      ({ report: r }) => [r.guards, r.flaky, r.effects, r.questions],
    ),
  ];
  return {
    node: h(
      ".stack",
      parts.map((one) => one.node),
    ),
    update: (overview) => parts.forEach((one) => one.update(overview)),
  };
}

export function runView(id, signal) {
  let [tab, position, graph, isStale, isLoading] = ["overview", null, null, false, false];
  const run = {
    id,
    signal,
    overview: null,
    refresh,
    read: (path) => read(id, path, signal),
    link: (to) => `#/runs/${id}/${tab}${to === null ? "" : `/${to}`}`,
    // The graph changes only when contracts are added.
    graph() {
      const size = run.overview.rows.length;
      if (graph?.size !== size) graph = { size, answer: run.read("graph") };
      graph.answer.catch(() => (graph = null));
      return graph.answer;
    },
  };
  const title = part(heading, ({ run }) => [run.title, statusOf(run), run.project, run.started]);
  const buttons = part(
    (actions) => controls(run, actions),
    ({ actions }) => [actions],
  );
  const asked = ({ report, actions }) => [
    report?.questions.filter((one) => one.open) ?? [],
    actions.includes("answer"),
  ];
  const banners = [part(notice, why), part((...found) => questions(run, ...found), asked), figures(signal)];
  const drawer = contractDrawer(run);
  const [problem, nav, body, tabs] = [h(".part"), h("nav.tabs", { "aria-label": "Views" }), h("div"), {}];
  const showProblem = onChange(problem, (text) => notice("bad", text));
  const showNav = onChange(nav, (shown) =>
    Object.entries(shown ? TABS : {}).map(([name, label]) =>
      h("a", { href: `#/runs/${id}/${name}`, "data-tab": name }, label),
    ),
  );

  function draw() {
    const { overview } = run;
    if (!overview) return;
    [title, buttons, ...banners].forEach((one) => one.update(overview));
    showNav(Boolean(overview.report));
    for (const link of nav.children) link.ariaCurrent = link.dataset.tab === tab ? "page" : null;
    if (!overview.report) {
      const isOpen = overview.run.status === "running";
      const state = isOpen
        ? ["Not started yet", "It starts when its turn comes."]
        : ["Nothing ran", "The project is as it was."];
      fill(body, h(".card", empty(...state)));
      return;
    }
    tabs[tab] ??= tabFor(tab, run);
    if (body.firstChild !== tabs[tab].node) fill(body, tabs[tab].node);
    tabs[tab].update(overview);
    drawer.show(position);
  }

  async function refresh() {
    isStale = true;
    if (isLoading) return;
    isLoading = true;
    while (isStale && !signal.aborted) {
      isStale = false;
      const began = performance.now();
      await load();
      // A large run is asked for less often, so that watching it does not slow it down.
      await pause(Math.max(0.25, (3 * (performance.now() - began)) / 1000));
    }
    isLoading = false;
  }

  async function load() {
    try {
      run.overview = { ...(await run.read("overview")), received: performance.now() };
      showProblem(null);
    } catch (error) {
      showProblem(error.message);
      if (!run.overview)
        fill(body, h(".card", empty("This run can't be shown", h("a", { href: "#/" }, "Back to the runs"))));
    }
    if (!signal.aborted) draw();
  }

  async function watch() {
    await load();
    while (!saved && !signal.aborted) {
      const ended = await follow(id, run.overview?.seq ?? 0, refresh, signal).catch(() => null);
      if (problem.firstChild || JSON.stringify(ended) !== JSON.stringify(run.overview?.run)) refresh();
      await pause(1.5);
    }
  }

  fill(body, h("p.loading", "Loading…"));
  watch();
  return {
    node: h(
      ".stack",
      h("header.page", title.node, buttons.node),
      problem,
      banners.map((one) => one.node),
      nav,
      body,
    ),
    go(name, contract) {
      [tab, position] = [Object.hasOwn(TABS, name) ? name : "overview", contract];
      draw();
    },
  };
}
