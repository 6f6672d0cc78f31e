// The frame of the page, the token, and which view the address names.

import { get, saved, useToken } from "./api.js";
import { fill, h, pause } from "./dom.js";
import { field, icon, iconButton, notice } from "./parts.js";
import { runView } from "./run.js";
import { runsView } from "./runs.js";

const view = h("main");
const crumb = h("span.crumb");
let current = null;

function setTheme(theme) {
  document.documentElement.style.colorScheme = theme ?? "";
  dispatchEvent(new Event("theme"));
}

function flipTheme() {
  const chosen = document.documentElement.style.colorScheme;
  const isDark = chosen ? chosen === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  setTheme(isDark ? "light" : "dark");
  if (!saved) localStorage.setItem("theme", isDark ? "light" : "dark");
}

function leave() {
  current?.leaving.abort();
  current = null;
  document.querySelectorAll("dialog").forEach((dialog) => dialog.remove());
}

function signIn() {
  if (view.querySelector(".sign-in")) return;
  leave();
  const input = h("input", { type: "password", required: true, autocomplete: "off" });
  const onsubmit = (event) => {
    event.preventDefault();
    useToken(input.value.trim());
    route();
  };
  const refused = notice("bad", sessionStorage.getItem("token") && "The service does not know that token.");
  const hint = h("p.faint", "Open the link that ", h("code", "mea serve"), " printed, or enter its token.");
  const parts = [h("h1", "Sign in"), hint, field("Token", input), refused, h("button.primary", "Continue")];
  fill(view, h("form.card.sign-in", { onsubmit }, parts));
  input.focus();
}

// `mea run --dashboard` opens the page before its run exists.
async function goToLiveRun() {
  while (location.hash === "#/" && current) {
    const { runs } = await get("runs?limit=1&status=running").catch(() => ({ runs: [] }));
    if (runs.length && location.hash === "#/") location.hash = `#/runs/${runs[0].run_id}`;
    await pause(0.5);
  }
}

function route() {
  const given = new URLSearchParams(location.hash.slice(1));
  if (given.has("token") && !saved) {
    useToken(given.get("token"));
    history.replaceState(null, "", "#/");
    leave();
  }
  const [, named, tab, position] = location.hash.match(/^#\/runs\/([\w-]+)(?:\/([a-z]+)(?:\/(\d+))?)?$/) ?? [];
  const run = saved ? saved.run : named;
  if (!current || current.run !== run) {
    leave();
    const leaving = new AbortController();
    current = { run, leaving, ...(run ? runView(run, leaving.signal) : runsView(leaving.signal)) };
    fill(view, current.node);
    fill(crumb, run && h("code", run));
    document.title = run ? `${run} · mea` : "Runs · mea";
  }
  current.go?.(tab, position === undefined ? null : Number(position));
  if (given.has("follow") && !saved) goToLiveRun();
}

const brand = h("a.brand", { href: "#/", "aria-label": "mea: all runs" }, h("span.logo", icon("good")), "mea");
const theme = iconButton("theme", "Switch between light and dark", flipTheme);
document.body.append(h("nav.top", h("div", brand, crumb, theme)), view);
if (!saved) setTheme(localStorage.getItem("theme"));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => dispatchEvent(new Event("theme")));
addEventListener("hashchange", route);
addEventListener("locked", signIn);
route();
