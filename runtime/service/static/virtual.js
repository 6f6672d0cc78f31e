// A list of links of any length, of which only those in sight exist.

import { h } from "./dom.js";

const SPARE = 8;

export function virtualList({ label, height, render, nearEnd = () => {} }) {
  let items = [];
  const shown = new Map();
  const inner = h(".virtual-inner", { role: "list", "aria-label": label });
  const node = h(".virtual", { onscroll: draw, onkeydown: move }, inner);

  function place(at) {
    const mark = JSON.stringify(items[at]);
    const old = shown.get(at);
    if (old?.mark === mark) return;
    const style = { top: `${at * height}px`, height: `${height}px` };
    const where = { role: "listitem", "aria-posinset": at + 1, "aria-setsize": items.length };
    const row = h("div", { style, ...where }, render(items[at]));
    const hadFocus = old?.row.contains(document.activeElement);
    // In order, since that is the order of the Tab key.
    if (old) old.row.replaceWith(row);
    else inner.insertBefore(row, [...inner.children].find((other) => other.ariaPosInSet > at + 1) ?? null);
    if (hadFocus) row.firstChild.focus({ preventScroll: true });
    shown.set(at, { row, mark });
  }

  function draw() {
    const first = Math.max(0, Math.floor(node.scrollTop / height) - SPARE);
    const end = Math.min(items.length, Math.ceil((node.scrollTop + node.clientHeight) / height) + SPARE);
    for (const [at, { row }] of shown) {
      if (at < first || at >= end) {
        row.remove();
        shown.delete(at);
      }
    }
    for (let at = first; at < end; at++) place(at);
    if (end === items.length) nearEnd();
  }

  function move(event) {
    const at = event.target.closest("[role=listitem]")?.ariaPosInSet - 1;
    const to = { ArrowDown: at + 1, ArrowUp: at - 1, Home: 0, End: items.length - 1 }[event.key];
    if (!(to in items)) return;
    event.preventDefault();
    node.scrollTop = Math.max(Math.min(node.scrollTop, to * height), (to + 1) * height - node.clientHeight);
    draw();
    shown.get(to).row.firstChild.focus();
  }

  new ResizeObserver(draw).observe(node);
  return {
    node,
    show(next) {
      items = next;
      inner.style.height = `${items.length * height}px`;
      draw();
    },
  };
}
