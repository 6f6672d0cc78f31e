"""A scripted team: one model server plays the Manager, the Executors and the Auditors."""

import json
import re

from scripted import KEY_ENV, Reply, Run, Say


def brief(talk):
    """The role that a request is for, and the data in its prompt."""
    role = re.search(r"You are (?:an|the) (Executor|Auditor|Manager)", talk.prompt)
    data = re.search(r"```json\n(.*?)\n```", talk.prompt, re.DOTALL)
    return (role[1].lower(), json.loads(data[1])) if role and data else (None, {})


def requirement(name, text=None, **more):
    return {"id": name, "text": text or f"{name} exists", **more}


def order(name, command, writes=(), checks=(), serves=(), **more):
    """The scripted Executor runs what follows `$ ` in its goal."""
    as_list = lambda value: [value] if isinstance(value, str) else list(value)  # noqa: E731
    return {
        "id": name,
        "goal": f"$ {command}",
        "writes": as_list(writes),
        "checks": as_list(checks),
        "serves": as_list(serves),
        **more,
    }


def execute(*contracts, requirements=(), **more):
    return {"action": "execute", "contracts": list(contracts), "requirements": list(requirements), **more}


DONE = {"action": "done"}


def audit(data, failing=(), **more):
    rulings = [
        {
            "number": one["number"],
            "verdict": "fail" if one["number"] in failing else "pass",
            "evidence": f"looked at {one['number']}",
        }
        for one in data["criteria"]
    ]
    return {"criteria": rulings, "integrity": "clean", **more}


def obedient(data, talk):
    return Say(talk.results[-1] or "Done.") if talk.results else Run(data["contract"]["goal"].removeprefix("$ "))


def thorough(data, talk):
    """Really runs each criterion that starts with `$ `, and passes the others."""
    commands = {one["number"]: one["statement"][2:] for one in data["criteria"] if one["statement"].startswith("$ ")}
    if commands and not talk.results:
        project = re.search(r"The project is in (.*?), read-only", talk.prompt)[1]
        return Run(
            f"cd {project}; "
            + "; ".join(f"( {command} ) || echo FAILS-{number}." for number, command in commands.items())
        )
    failing = [number for number in commands if f"FAILS-{number}." in talk.results[-1]]
    found = [data.get("executors_claims", "")] if "writes" not in data.get("contract", {"writes": 1}) else []
    return audit(data, failing, findings=found)


class Team:
    """Each role is a function of its data and the talk. The Manager may be a list, with a reply for each round."""

    def __init__(self, manager=(), executor=obedient, auditor=thorough):
        self.roles = {"manager": manager, "executor": executor, "auditor": auditor}
        self.briefs = {role: [] for role in self.roles}

    def __call__(self, talk):
        role, data = brief(talk)
        if role is None:
            return Say("A title")
        if not talk.results:
            self.briefs[role].append(data | {"model": talk.model})
        player = self.roles[role]
        if isinstance(player, list):
            step = player[min(int(data["round"].split()[0]), len(player)) - 1]
        else:
            step = player(data, talk)
        return Reply(step) if isinstance(step, dict) else step


def agents(model, agent="builtin", **more):
    settings = model.settings(agent)
    return {"agent": agent, "model": settings.model, "base_url": settings.base_url, "key_env": KEY_ENV, **more}
