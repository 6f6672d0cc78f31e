// The pieces that several views share.

import { fill, h, svg } from "./dom.js";
import { number } from "./format.js";

const TONES = {
  good: ["verified", "completed", "pass"],
  bad: ["failed", "fail"],
  busy: ["running", "observed"],
  warn: ["waiting", "blocked", "stopped", "interrupted", "inconclusive", "stale", "untrusted", "unknown"],
};
const ICONS = {
  good: "m4 8.5 2.7 2.7L12 5.2",
  bad: "m4.8 4.8 6.4 6.4m0-6.4-6.4 6.4",
  busy: "M8 3.5A4.5 4.5 0 1 1 3.5 8",
  warn: "M8 3.8v5m0 3.2v.1",
  idle: "M8 4.5a3.5 3.5 0 1 0 .01 0",
  plus: "M8 3.5v9M3.5 8h9",
  minus: "M3.5 8h9",
  fit: "M2.5 4v8m11-8v8M5 8h6",
  theme: "M13.5 9.5A5.7 5.7 0 0 1 6.5 2.5a5.7 5.7 0 1 0 7 7z",
};

export const toneOf = (status) => Object.keys(TONES).find((tone) => TONES[tone].includes(status)) ?? "idle";
export const statusOf = (run) => (run.queued ? "queued" : run.status);

export function icon(name) {
  return svg(`svg.icon.icon-${name}`, { viewBox: "0 0 16 16", "aria-hidden": "true" }, svg("path", { d: ICONS[name] }));
}

export function iconButton(name, label, onclick) {
  return h("button.quiet.square", { type: "button", title: label, "aria-label": label, onclick }, icon(name));
}

export function badge(status) {
  return h(`span.badge.${toneOf(status)}`, icon(toneOf(status)), status);
}

export function meter(verified, failed, total) {
  const part = (tone, value) => h(`span.${tone}`, { style: { width: `${total ? (100 * value) / total : 0}%` } });
  const label = `${number(verified)} of ${number(total)} verified`;
  return h("span.meter", { role: "img", "aria-label": label }, part("good", verified), part("bad", failed));
}

export function card(title, tools, ...body) {
  return h("section.card", h("header", h("h2", title), tools), body);
}

export function empty(title, ...body) {
  return h(".empty", h("strong", title), h("p", body));
}

export function notice(tone, text) {
  return text && h(`.notice.${tone}`, { role: tone === "bad" ? "alert" : "status" }, icon(tone), h("p", text));
}

export function table(headings, rows) {
  const body = rows.map((cells) =>
    h(
      "tr",
      cells.map((cell) => h("td", cell)),
    ),
  );
  return h(
    ".scrolls",
    h(
      "table",
      h(
        "thead",
        h(
          "tr",
          headings.map((text) => h("th", text)),
        ),
      ),
      h("tbody", body),
    ),
  );
}

// A node that fills itself once `load` has given its content.
export function later(load) {
  const node = h("div", h("p.loading", "Loading…"));
  load().then(
    (content) => fill(node, content),
    (error) => fill(node, notice("bad", error.message)),
  );
  return node;
}

// A part that folds, and whose content is made when it first opens.
export function fold(summary, open, content) {
  const body = h("div");
  const show = () => node.open && !body.firstChild && fill(body, content());
  const node = h("details.fold", { open, ontoggle: show }, h("summary", summary), body);
  show();
  return node;
}

export function choices(label, names, chosen) {
  const choose = (name) => {
    buttons.forEach((button, at) => button.setAttribute("aria-pressed", String(names[at] === name)));
    chosen(name);
  };
  const buttons = names.map((name, at) =>
    h("button", { type: "button", "aria-pressed": String(at === 0), onclick: () => choose(name) }, name),
  );
  return h(".choices", { role: "group", "aria-label": label }, buttons);
}

export function field(label, control) {
  return h("label.field", h("span", label), control);
}

// A form in a dialog. It stays open with the reason if `send` is refused.
export function ask(title, body, verb, send) {
  const problem = h("div");
  const go = h("button.primary", verb);
  const onsubmit = async (event) => {
    event.preventDefault();
    go.disabled = true;
    try {
      await send(Object.fromEntries(new FormData(event.target)));
      dialog.close();
    } catch (error) {
      fill(problem, notice("bad", error.message));
    }
    go.disabled = false;
  };
  const back = h("button", { type: "button", onclick: () => dialog.close() }, "Close");
  const form = h("form", { onsubmit }, h("h2", title), body, problem, h("footer", back, go));
  const dialog = h("dialog.modal", { "aria-label": title, onclose: () => dialog.remove() }, form);
  document.body.append(dialog);
  dialog.showModal();
}
