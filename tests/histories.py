"""Events for tests of the fold and the ledger, with no sandbox behind them."""

from mea.runtime import events as e
from mea.runtime.fold import IllegalMoveError, fold
from mea.runtime.ledger import decode, read_encoded

RAN = e.Execution(node="local", started=1.0, finished=2.0, ending="exited", exit_code=0)
SURVEY = e.Survey(private="", built=[], outputs=[], dependencies=[], hidden=[], rules=None)


def read_lines(path):
    return [decode(data, e.Line) for _, data in read_encoded(path, 0, -1)]


def opening(needs):
    """A run with the guard `guard`, in which contract `x` has the check `check-x`."""
    terms = [e.Terms(id=name, spec={}, checks=[f"check-{name}"], needs=list(needs[name])) for name in needs]
    opened = e.Opened(
        tree="start",
        run_id="run",
        project="/project",
        options=e.Options(jobs=2),
        plan={},
        survey=SURVEY,
        sandbox="bwrap",
        environment="here",
        guards=["guard"],
    )
    return [opened, e.Planned(tree="start", contracts=terms)]


def evidence(check, tree, verdict="pass"):
    return e.Evidence(
        tree=tree, check=check, command="", stage="audit", verdict=verdict, view=tree, environment="here", execution=RAN
    )


def life(name, head, tree, verdict="pass", attempt=1):
    about = {"contract": name, "attempt": attempt}
    return [
        e.Started(tree=head, **about),
        e.Executed(tree=head, execution=RAN, **about),
        e.Observed(tree=f"branch-{name}-{attempt}", diff="", **about),
        evidence(f"check-{name}", f"branch-{name}-{attempt}", verdict),
        evidence("guard", tree),
        e.Landed(tree=tree, onto=head, landings=[e.Landing(tree=tree, **about)]),
    ]


def line(event):
    return e.Line(id="", parent=None, role=event.role, at=0.0, event=event)


def fold_legal(events, state=None):
    """Fold what is legal and pass over the rest."""
    for event in events:
        try:
            state = fold(state, line(event))
        except IllegalMoveError:
            continue
    return state
