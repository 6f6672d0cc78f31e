"""How a session begins: the plan bound to the project, and the events that say so."""

from pathlib import Path
from typing import NamedTuple

from ..sandbox.protocol import Sandbox
from ..sandbox.trees import Trees
from .context import Rules
from .events import AnyEvent, Opened, Options, Planned, Resumed, Survey
from .folder import git
from .folder.project import Scan
from .folder.survey import for_ledger
from .jobs import Jobs
from .plans.expand import Item
from .plans.models import Plan
from .resumption import Resumption, retries, surroundings
from .state import State
from .terms import for_storing, rekeyed, terms_for
from .views import Views


class Outset(NamedTuple):
    options: Options
    rules: Rules
    jobs: Jobs
    events: list[AnyEvent]


class Ground(NamedTuple):
    """What any session starts from."""

    root: Path
    trees: Trees
    sandbox: Sandbox
    plan: Plan
    items: list[Item]

    def new_run(self, run_id: str, options: Options, scan: Scan) -> Outset:
        rules, jobs = self._bind(run_id, options, scan.tree, found := for_ledger(scan))
        opened = Opened(
            tree=scan.tree,
            run_id=run_id,
            project=str(self.root),
            options=options,
            plan=for_storing(self.plan),
            survey=found,
            sandbox=self.sandbox.name,
            environment=self.sandbox.fingerprint,
            surroundings=surroundings(self.root, found, rules),
            guards=[guard.key for guard in rules.guards],
            end_guards=[guard.key for guard in rules.end_guards],
            commit=git.head(self.root),
        )
        return Outset(options, rules, jobs, [opened, Planned(tree=scan.tree, contracts=terms_for(self.items, rules))])

    def later_session(self, state: State, how: Resumption, scan: Scan | None) -> Outset:
        """With `scan`, the run goes on from the user's folder as it is now."""
        options = how.options(state)
        start, found = (scan.tree, for_ledger(scan)) if scan else (state.start, state.survey)
        rules, jobs = self._bind(state.opened.run_id, options, start, found)
        retry, repeat = retries(state, rules, how)
        resumed = Resumed(
            tree=state.head,
            session=state.session + 1,
            purpose=how.purpose_for(state),
            branch=how.branch_for(state),
            options=options,
            environment=self.sandbox.fingerprint,
            surroundings=surroundings(self.root, found, rules),
            survey=found if scan else None,
            terms=rekeyed(state, rules),
            guards=[guard.key for guard in rules.guards],
            end_guards=[guard.key for guard in rules.end_guards],
            retry=retry,
            repeat=repeat,
        )
        return Outset(options, rules, jobs, [resumed])

    def _bind(self, run_id: str, options: Options, start: str, found: Survey) -> tuple[Rules, Jobs]:
        rules = Rules(Views(self.trees, str(self.root), start, found, self.plan), self.plan, run_id)
        for item in self.items:
            rules.add(item.contract)
        return rules, Jobs(self.plan, options, str(self.root), start, found)
