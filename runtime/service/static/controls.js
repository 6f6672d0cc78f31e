// What a person can do to a run: its buttons, and its questions.

import { post } from "./api.js";
import { fill, h } from "./dom.js";
import { ask, field, notice } from "./parts.js";

const amendment = () => field("What should be different?", h("textarea", { name: "text", rows: 5, required: true }));
const branch = () =>
  field("Or write it to a new git branch", h("input.mono", { name: "branch", placeholder: "mea/result" }));

const BUDGETS = { max_rounds: "Rounds", max_tokens: "Tokens", max_cost: "Dollars", max_seconds: "Seconds" };

function budget({ overview }) {
  const input = ([name, label]) =>
    field(label, h("input", { name, type: "number", step: "any", min: 0, placeholder: "As before" }));
  return overview.run.status === "stopped" && [h("h3", "A new budget"), h(".pair", Object.entries(BUDGETS).map(input))];
}

const ACTIONS = {
  amend: { label: "Amend", says: "The Manager plans again with this.", more: amendment },
  cancel: { label: "Cancel run", says: "Its sandboxes are stopped. Verified work is kept, and it can be resumed." },
  undo: { label: "Undo", says: "Its changes are taken out of the project. Edits made since are kept." },
  retry: {
    label: "Retry failed",
    says: "What did not land gets another turn.",
    path: "resume",
    body: { failed: true },
  },
  resume: { label: "Resume", says: "It goes on where it stopped.", more: budget, primary: true },
  apply: { label: "Apply", says: "The verified work is written to the project's folder.", more: branch, primary: true },
};

export function controls(run, actions) {
  const button = ([name, { label, says, more, path = name, body, primary }]) => {
    const send = async (values) => {
      await post(`runs/${run.id}/${path}`, {
        ...body,
        ...Object.fromEntries(Object.entries(values).filter(([, v]) => v)),
      });
      run.refresh();
    };
    const onclick = () => ask(label, [h("p.faint", says), more?.(run)], label, send);
    const isFirst = primary && !(name === "apply" && actions.includes("resume"));
    return h(isFirst ? "button.primary" : "button", { onclick }, label);
  };
  return h(
    ".buttons",
    Object.entries(ACTIONS)
      .filter(([name]) => actions.includes(name))
      .map(button),
  );
}

function question(run, asked, mayAnswer) {
  const problem = h(".part");
  const send = async (text) => {
    inputs.disabled = true;
    try {
      await post(`runs/${run.id}/answer`, { question: asked.id, text });
      fill(problem, notice("good", "Your answer is on its way to the run."));
      run.refresh();
    } catch (error) {
      fill(problem, notice("bad", error.message));
      inputs.disabled = false;
    }
  };
  const isApproval = asked.choices.join() === "yes,no";
  const words = h("input", { required: true, "aria-label": "Your answer", placeholder: "Your answer" });
  const inputs = h(
    "fieldset.buttons",
    asked.choices.map((choice) => h("button", { type: "button", onclick: () => send(choice) }, choice)),
    !isApproval && [words, h("button.primary", "Answer")],
  );
  const onsubmit = (event) => {
    event.preventDefault();
    send(words.value);
  };
  const title = h("h2", isApproval ? "Approval needed" : "A question for you");
  return h("form.question", { onsubmit }, title, h("p", asked.text), mayAnswer && inputs, problem);
}

export function questions(run, open, mayAnswer) {
  return open.map((asked) => question(run, asked, mayAnswer));
}
