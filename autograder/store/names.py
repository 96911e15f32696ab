"""Compare the names of people and of teams, as rosters and downloads spell them."""

import re
from collections import Counter
from collections.abc import Collection, Iterable

from autograder.intake.tables import plain_title
from autograder.results import Origin, System


def name_words(name: str) -> tuple[str, ...]:
    """The same for "O'Neil, Jane", "Jane ONeil" and "jane_oneil"."""
    return tuple(sorted(re.findall(r"[^\W_]+", re.sub("['’]", "", name.casefold()))))


def letters(*words: str) -> str:
    """Canvas drops the spaces from a name."""
    return "".join(sorted("".join(words)))


def are_alike(one: str, other: str) -> bool:
    """A name may have been changed in part, or saved in a code page that garbled its accents."""
    plain = {letters(*name_words(name)).encode("ascii", "ignore") for name in (one, other)}
    shares_a_word = not set(name_words(one)).isdisjoint(name_words(other))
    return not (one and other) or shares_a_word or (len(plain) == 1 and plain != {b""})


def hidden_names(origins: Iterable[Origin]) -> set[str]:
    """Where Moodle hides the names in an assignment, it has one word for everyone."""
    counts = Counter(name for name, _ in {(origin.name, origin.id) for origin in origins})
    return {
        "Participant",
        *(n for n, count in counts.items() if count > 1 and len(name_words(n)) == 1),
    }


def team_key(name: str) -> str:
    """The same for "Team 3", "team_3" and "team3". Two numbers stay apart, as in G1_11."""
    spaced = re.sub(r"[\s_]+", " ", name.casefold())
    return re.sub(r"(?<!\d) | (?!\d)", "", spaced)


def team_named(name: str, teams: Collection[str]) -> str | None:
    """An LMS may drop punctuation from a name. That will do, if it leaves only one team."""
    for key in (team_key, plain_title):
        if len(found := [team for team in teams if key(team) == key(name)]) == 1 and key(name):
            return found[0]
    return None


def team_of(origins: Iterable[Origin], teams: Collection[str]) -> str | None:
    """The team that a group download names. A member's name may follow it."""
    for origin in origins if teams else ():
        name = origin.id if origin.system is System.BLACKBOARD else origin.name
        if origin.system is not System.NBGRADER and (
            team := team_named(name, teams) or team_named(name.rpartition(" - ")[0], teams)
        ):
            return team
    return None
