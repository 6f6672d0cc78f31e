// Every element is made here, and a string only ever becomes a text node or an attribute's value.

// Controls but the tab and the newline, what reorders text, and the stand-ins for bytes that are not UTF-8.
const ACTIVE = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]/gu;

function escaped(character) {
  const code = character.charCodeAt(0);
  const isByte = code < 0x100 || (code >= 0xdc80 && code <= 0xdcff);
  return isByte ? `\\x${(code & 0xff).toString(16).padStart(2, "0")}` : `\\u${code.toString(16)}`;
}

export function inert(text) {
  return String(text).replaceAll("\r\n", "\n").replace(ACTIVE, escaped);
}

export function fill(node, ...children) {
  const made = document.createDocumentFragment();
  for (const child of children.flat(Infinity)) {
    if (child !== null && child !== undefined && child !== false && child !== "") {
      made.append(child instanceof Node ? child : inert(child));
    }
  }
  node.replaceChildren(made);
  return node;
}

function build(node, classes, children) {
  if (classes.length) node.setAttribute("class", classes.join(" "));
  const properties = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(properties)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(node.style, value);
    else if (value === true) node.setAttribute(name, "");
    else if (value !== null && value !== undefined && value !== false) node.setAttribute(name, inert(value));
  }
  return fill(node, children);
}

// h("a.one.two", {href}, ...children). The properties may be left out.
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElement(tag || "div"), classes, children);
}

export function svg(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), classes, children);
}

// Gives a function that draws into `node` only when its arguments differ, so that focus and typing survive a refresh.
export function onChange(node, render) {
  let last;
  return (...values) => {
    if (last !== (last = JSON.stringify(values))) fill(node, render(...values));
  };
}

export function pause(seconds) {
  return new Promise((resolve) => setTimeout(resolve, seconds * 1000));
}
