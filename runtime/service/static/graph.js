// The contracts as a graph, from left to right, with why each one waits. A large `each` is one node.

import { holdUp } from "./contracts.js";
import { fill, h, onChange, svg } from "./dom.js";
import { count, number } from "./format.js";
import { card, empty, icon, meter, notice, toneOf } from "./parts.js";

const [WIDTH, HEIGHT, ACROSS, DOWN] = [236, 72, 56, 14];
const [SMALL_GROUP, MOST_NODES] = [4, 400];
const WORST_FIRST = ["running", "observed", "failed", "inconclusive", "blocked", "cancelled", "stale", "pending"];

function nodesOf(rows, graph) {
  const sizes = Map.groupBy(rows, (row) => row.group);
  const groups = new Map();
  const nodeAt = rows.map((row, position) => {
    const key = row.group !== null && sizes.get(row.group).length > SMALL_GROUP ? row.group : position;
    if (!groups.has(key)) groups.set(key, { name: key === position ? row.id : key, members: [], after: new Map() });
    groups.get(key).members.push(position);
    return groups.get(key);
  });
  graph.waits.slice(0, rows.length).forEach((waits, position) => {
    for (const wait of waits) {
      if (nodeAt[wait.on] && nodeAt[wait.on] !== nodeAt[position]) nodeAt[position].after.set(nodeAt[wait.on], wait);
    }
  });
  return [...groups.values()];
}

// Each node goes right of all that it waits for, and as near to their height as there is room.
function layOut(nodes) {
  const visit = (node) => {
    if (node.column !== undefined) return;
    // Set first, since two groups may wait for parts of each other.
    [node.column, node.above] = [0, new Set()];
    const before = [...node.after.keys()];
    before.forEach(visit);
    node.column = Math.max(-1, ...before.map((other) => other.column)) + 1;
    // An edge that a longer path implies is left out.
    node.edges = before.filter((other) => !before.some((between) => between.above.has(other)));
    node.above = new Set(before.flatMap((other) => [other, ...other.above]));
  };
  nodes.forEach(visit);
  const wish = (node) => Math.min(...node.edges.map((other) => other.row ?? 0), node.edges.length ? Infinity : 0);
  const isLinked = new Set(nodes.flatMap((node) => node.edges));
  for (const [, column] of [...Map.groupBy(nodes, (node) => node.column)].sort(([one], [other]) => one - other)) {
    let free = 0;
    for (const node of column.sort(
      (one, other) => wish(one) - wish(other) || isLinked.has(other) - isLinked.has(one),
    )) {
      free = (node.row = Math.max(free, wish(node))) + 1;
      [node.x, node.y] = [node.column * (WIDTH + ACROSS), node.row * (HEIGHT + DOWN)];
    }
  }
}

function edge(from, to) {
  const { kind, reason } = to.after.get(from);
  const [x, y, end] = [from.x + WIDTH, from.y + HEIGHT / 2, to.y + HEIGHT / 2];
  const turn = to.x - ACROSS;
  // A long edge runs between the rows, and not behind the nodes that it passes.
  const lane = from.y + HEIGHT + DOWN / 2;
  const bend = (left, top, right, bottom) =>
    `C${left + ACROSS / 2} ${top} ${left + ACROSS / 2} ${bottom} ${right} ${bottom}`;
  const way =
    turn > x ? `${bend(x, y, x + ACROSS, lane)}H${turn}${bend(turn, lane, to.x - 2, end)}` : bend(x, y, to.x - 2, end);
  const tip = `M${to.x - 7} ${end - 4}l5 4l-5 4`;
  return svg(
    `g.edge.${kind}`,
    svg("title", `${to.name} ${reason}`),
    svg("path", { d: `M${x} ${y}${way}` }),
    svg("path", { d: tip }),
  );
}

function box(run, node, rows, graph) {
  const statuses = node.members.map((position) => rows[position].status);
  const status = WORST_FIRST.find((one) => statuses.includes(one)) ?? "verified";
  const position = node.members[statuses.indexOf(status)];
  const among = (one) => statuses.filter((other) => other === one).length;
  const waited = node.edges.map((other) => node.after.get(other).reason).join("; ");
  const note = (status === "pending" && holdUp(graph.waits[position], rows)) || rows[position].reason || waited;
  const isGroup = statuses.length > 1;
  return h(
    `a.node.${toneOf(status)}`,
    {
      href: run.link(position),
      title: note,
      style: { left: `${node.x}px`, top: `${node.y}px`, width: `${WIDTH}px`, height: `${HEIGHT}px` },
    },
    h(
      "span.title",
      icon(toneOf(status)),
      h("code.cut.grow", node.name),
      h("small", isGroup ? `${number(among("verified"))} / ${number(statuses.length)}` : status),
    ),
    isGroup && meter(among("verified"), among("failed"), statuses.length),
    note && h(isGroup ? "small.cut" : "small.clamp", note),
  );
}

function picture(run, rows, graph) {
  const all = nodesOf(rows, graph);
  const nodes = all.slice(0, MOST_NODES);
  const isShown = new Set(nodes);
  for (const node of nodes) node.after = new Map([...node.after].filter(([other]) => isShown.has(other)));
  layOut(nodes);
  const [width, height] = [
    Math.max(...nodes.map(({ x }) => x)) + WIDTH,
    Math.max(...nodes.map(({ y }) => y)) + HEIGHT + DOWN,
  ];
  const edges = nodes.flatMap((node) => node.edges.map((other) => edge(other, node)));
  return [
    notice(
      "warn",
      all.length > MOST_NODES &&
        `This shows ${MOST_NODES} of ${count(all.length, "node")}. Each contract's page says why it waits.`,
    ),
    h(
      ".graph",
      { style: { width: `${width}px`, height: `${height}px` } },
      svg("svg", { width, height }, edges),
      nodes.map((node) => box(run, node, rows, graph)),
    ),
  ];
}

export function graphView(run) {
  let graph = null;
  const body = h(".stack.inset.board", h("p.loading", "Loading…"));
  const draw = onChange(body, (rows) => (rows.length ? picture(run, rows, graph) : empty("No contracts yet")));
  const legend = h(".legend", h("span.key.key-needs", "needs"), h("span.key.key-conflict", "same paths or lock"));
  return {
    node: card("What waits for what", legend, body),
    async update() {
      try {
        graph = await run.graph();
      } catch (error) {
        return fill(body, notice("bad", error.message));
      }
      draw(run.overview.rows, graph.waits.length);
    },
  };
}
