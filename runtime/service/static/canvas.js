// A canvas that follows its size, the screen's density and the theme.

import { h } from "./dom.js";

const COLOURS = ["line", "faint", "sunken", "accent", "audit", "merge", "good", "bad"];

function palette(parent) {
  const probe = parent.appendChild(h("span"));
  const colour = (name) => {
    probe.style.color = `var(--${name})`;
    return [name, getComputedStyle(probe).color];
  };
  const colours = Object.fromEntries(COLOURS.map(colour));
  probe.remove();
  return colours;
}

export function surface(properties, paint, signal) {
  const node = h("canvas", { role: "img", ...properties });
  let frame = null;
  const draw = () => {
    frame = null;
    const { clientWidth: width, clientHeight: height } = node;
    if (!width) return;
    [node.width, node.height] = [width * devicePixelRatio, height * devicePixelRatio];
    const pen = node.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = `11px ${getComputedStyle(node).fontFamily}`;
    pen.textBaseline = "middle";
    paint(pen, width, height, palette(node.parentNode));
  };
  const redraw = () => (frame ??= requestAnimationFrame(draw));
  new ResizeObserver(redraw).observe(node);
  addEventListener("theme", redraw, { signal });
  return { node, redraw };
}

const STEPS = [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600];

// Round times between `from` and `to`, each with its label.
export function ticks(from, to, most) {
  const step = STEPS.find((size) => (to - from) / size <= most) ?? Math.ceil((to - from) / most / 3600) * 3600;
  const [unit, name] = step >= 3600 ? [3600, "h"] : step >= 60 ? [60, "min"] : [1, "s"];
  const found = [];
  for (let at = Math.ceil(from / step); at * step <= to; at++) {
    found.push([at * step, `${Number(((at * step) / unit).toFixed(3))} ${name}`]);
  }
  return found;
}
