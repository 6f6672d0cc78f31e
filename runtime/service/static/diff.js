// A patch, file by file.

import { h } from "./dom.js";
import { count } from "./format.js";
import { fold, notice } from "./parts.js";

const [FILES_AT_ONCE, LINES_AT_ONCE, OPEN_FILES] = [200, 1000, 12];
const KINDS = { "+": "added", "-": "removed", "@": "hunk" };

// Git writes the unusual bytes of a name in octal.
function nameOf(header) {
  const sides = header.slice("diff --git ".length);
  const name = sides.slice((sides.length + 1) / 2);
  if (!name.startsWith('"')) return name.slice(2);
  const bytes = name.slice(3, -1).replace(/\\([0-7]{3})/g, (_, octal) => String.fromCharCode(parseInt(octal, 8)));
  return new TextDecoder().decode(Uint8Array.from(bytes, (byte) => byte.charCodeAt(0)));
}

function parse(patch) {
  const files = [];
  let [file, old, now] = [null, 0, 0];
  for (const text of patch.split("\n").slice(0, -1)) {
    const hunk = text.match(/^@@ -(\d+)\S* \+(\d+)/);
    if (text.startsWith("diff --git ") || text.startsWith("# mode")) {
      files.push((file = { name: text[0] === "#" ? text.slice(2) : nameOf(text), lines: [], notes: [] }));
    } else if (hunk) {
      [old, now] = [Number(hunk[1]), Number(hunk[2])];
      file.lines.push({ text });
    } else if (file.lines.length) {
      file.lines.push({ text, old: " -".includes(text[0]) && old++, now: " +".includes(text[0]) && now++ });
    } else if (/^(new|deleted|old|Binary) /.test(text)) {
      file.notes.push(text.replace(/^(\w+ file) mode 100644$/, "$1").replace(/^Binary .*/, "binary"));
    }
  }
  return files;
}

function inPieces(items, size, noun, render) {
  const rest = items.slice(size);
  const onclick = ({ target }) => target.replaceWith(...inPieces(rest, size, noun, render));
  return [
    ...items.slice(0, size).map(render),
    ...(rest.length ? [h("button", { onclick }, `${count(rest.length, noun)} more`)] : []),
  ];
}

function fileView({ name, lines, notes }, isOpen) {
  const total = (sign) => lines.filter(({ text }) => text[0] === sign).length;
  const line = ({ text, old, now }) =>
    h(`.line.${KINDS[text[0]] ?? "same"}`, h("i", old), h("i", now), h("span", text));
  const summary = [
    h("code.grow.wraps", name),
    h("small", notes.join(", ")),
    h("small.plus", `+${total("+")}`),
    h("small.minus", `−${total("-")}`),
  ];
  return fold(summary, isOpen, () => h(".patch", inPieces(lines, LINES_AT_ONCE, "line", line)));
}

export function diffView({ patch, changed, cut }) {
  const files = parse(patch);
  if (!changed.length) return h("p.faint", "No file was changed.");
  return h(
    ".stack.tight",
    notice(
      "warn",
      cut && `This shows ${files.length} of ${count(changed.length, "file")}. \`mea diff\` prints the whole change.`,
    ),
    inPieces(files, FILES_AT_ONCE, "file", (file) => fileView(file, files.length <= OPEN_FILES)),
  );
}
