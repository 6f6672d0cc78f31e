// The form that starts a run.

import { get, post } from "./api.js";
import { fill, h } from "./dom.js";
import { ask, choices, field } from "./parts.js";

const EXAMPLE = `[[contract]]
id = "format"
each = "src/**/*.py"
run = "ruff format {item}"
writes = ["{item}"]
checks = ["ruff format --check {item}"]`;

function fields(kind, agents) {
  if (kind === "Plan file") {
    return field("Path in the project", h("input.mono", { name: "plan", required: true, placeholder: "plan.toml" }));
  }
  if (kind === "Plan") {
    const properties = { name: "toml", required: true, rows: 10, spellcheck: "false", placeholder: EXAMPLE };
    return field("Plan, in TOML", h("textarea.mono", properties));
  }
  return [
    field("What should be done?", h("textarea", { name: "task", required: true, rows: 6 })),
    h(
      ".pair",
      field(
        "Agent",
        h(
          "select",
          { name: "agent" },
          h("option", { value: "" }, "As in mea.toml"),
          agents.map((agent) => h("option", agent)),
        ),
      ),
      field("Model", h("input", { name: "model", placeholder: "The agent's default" })),
    ),
  ];
}

export async function newRun() {
  const { projects, agents } = await get("service").catch(() => ({ projects: [], agents: [] }));
  const what = h(".stack", fields("Plan", agents));
  const project = h("input.mono", { name: "project", required: true, value: projects[0], list: "projects" });
  const body = [
    field("Project", project),
    h(
      "datalist",
      { id: "projects" },
      projects.map((value) => h("option", { value })),
    ),
    choices("What to run", ["Plan", "Plan file", "Task"], (kind) => fill(what, fields(kind, agents))),
    what,
    h(
      "label.check",
      h("input", { type: "checkbox", name: "apply", checked: true }),
      "Apply verified work to the project",
    ),
  ];
  // One key for the form, so that sending it again after a lost answer starts no second run.
  const key = crypto.getRandomValues(new Uint32Array(4)).join("-");
  ask("New run", body, "Start", async ({ apply, ...values }) => {
    const given = Object.fromEntries(Object.entries(values).filter(([, value]) => value));
    const run = await post("runs", { ...given, apply: Boolean(apply) }, key);
    location.hash = `#/runs/${run.run_id}`;
  });
}
