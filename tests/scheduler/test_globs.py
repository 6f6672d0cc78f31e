"""The matcher, on seeded random globs, against the standard library's."""

import random
from fnmatch import fnmatchcase
from itertools import product

from mea.scheduler.globs import ANY, GlobIndex, meet

NAMES = ["".join(letters) for length in range(1, 9) for letters in product("ab", repeat=length)]


def globs(count, longest):
    """Each as the matcher takes it, with the names that it should match."""
    chance = random.Random(1)
    texts = sorted({"".join(chance.choices("aab?*", k=chance.randint(1, longest))) for _ in range(count)})
    return {tuple(text.replace("?", ANY).split("*")): {n for n in NAMES if fnmatchcase(n, text)} for text in texts}


def test_a_glob_matches_the_names_that_fnmatch_does():
    for glob, names in globs(400, 8).items():
        assert {name for name in NAMES if meet(glob, (name,))} == names, glob


def test_globs_meet_exactly_when_a_name_matches_both():
    # Short enough that any two that meet do so in one of the names.
    some = globs(300, 4)
    index = GlobIndex(some)
    for glob, names in some.items():
        assert set(index.meeting(glob)) == {other for other, theirs in some.items() if names & theirs}, glob
