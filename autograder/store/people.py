"""Who is who. A person is a set of ids, which only downloads, rosters and `link` can join.

An id has a kind, as in `login:jdoe`, `canvas:4104` or `moodle-02:101`. A name joins nothing.
Where two rosters disagree, the later one holds.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property

from autograder.intake.roster import Listing
from autograder.intake.submissions import student_id
from autograder.results import Origin, System
from autograder.store.decisions import Linked, Listed, Numbered
from autograder.store.history import History
from autograder.store.journal import Journal
from autograder.store.names import are_alike, hidden_names, letters, name_words, team_named, team_of
from course_utils.errors import CourseError
from course_utils.harness.catalogue import all_labs

Id = str


def login(text: str) -> Id:
    return f"{'email' if '@' in text else 'login'}:{text.casefold()}"


def moodle(lab: str | None) -> str:
    """Moodle numbers its participants anew for each assignment, so each lab has its own kind."""
    return f"moodle-{(lab or '')[:2]}"


def row_id(roster: str, place: int) -> Id:
    return f"row:{roster}.{place}"


@dataclass(eq=False)
class Person:
    ids: set[Id]
    # What nobody has two of: a Canvas id, a number in one lab, a row of one roster.
    unique: dict[str, str] = field(default_factory=dict)
    rows: list[Listing] = field(default_factory=list)  # of the rosters, the latest first
    origins: list[Origin] = field(default_factory=list)  # from an LMS, the latest first
    histories: list[History] = field(default_factory=list)  # in the order of first seeing
    label: str = ""  # what the pages call them. It can be a folder's name
    is_listed: bool = False  # on a roster that no later one has replaced

    def __str__(self) -> str:
        return f"{self.name} ({self.label})" if self.name not in self.label else self.label

    @property
    def name(self) -> str:
        names = [row.name for row in self.rows] + [origin.name for origin in self.origins]
        return next(filter(None, names), "")

    @property
    def section(self) -> str:
        return next((row.section for row in self.rows if row.section), "")

    @property
    def handle(self) -> Id:
        """The id by which a decision names them."""
        return min(self.ids, key=lambda each: (each.startswith("row:"), each))

    def values(self, kind: str) -> list[str]:
        return sorted(each.partition(":")[2] for each in self.ids if each.startswith(f"{kind}:"))

    def is_on(self, roster: str) -> bool:
        return f"row:{roster}" in self.unique

    def is_not(self, other: "Person") -> bool:
        return any(self.unique.get(kind, value) != value for kind, value in other.unique.items())

    def id_in(self, system: System, lab: str | None) -> str:
        """The one that this LMS takes a mark by. It is empty if none is known."""
        if system in (System.CANVAS, System.MOODLE):
            return self.unique.get(moodle(lab) if system is System.MOODLE else system, "")
        known = [origin.id for origin in self.origins if origin.system is System.BLACKBOARD]
        known += [row.username for row in self.rows]
        known += [row.org_defined_id for row in self.rows if system is System.BRIGHTSPACE]
        return next((each for each in known if login(each) in self.ids), "")


class People:
    def __init__(
        self, histories: Sequence[History], journal: Journal, teams: Mapping[str, Collection[str]]
    ) -> None:
        """`teams` has their names, by lab. A team's id in an LMS is no student's."""
        self._by_id: dict[Id, Person] = {}
        self._teams = teams
        self._suggested: dict[Person, list[Person]] = {}  # every lab asks for the same
        self._accounts = _accounts(histories := sorted(histories, key=lambda h: h.received[0].seen))
        self._disputes: list[tuple[str | None, Id, Id]] = []  # a lab, an account and its number
        self._hidden = {n for own in _moodle_origins(histories).values() for n in hidden_names(own)}
        rosters = {roster.digest: roster for roster in reversed(journal.of(Listed))}
        for roster in rosters.values():
            self._take_roster(roster)
        for sheet in reversed(journal.of(Numbered)):
            self._take_numbers(rosters[sheet.roster], sheet.lab)
        for history in histories:
            self._take_origins(history)
        self._take_links(journal.of(Linked))
        for account in self._accounts.values():  # a folder may be named after any id on a roster
            found = self._with_text(account.partition(":")[2], [System.CANVAS])
            if len(listed := [each for person, each in found.items() if person.rows]) == 1:
                self._join(account, listed[0])
        self._describe(histories, list(rosters.values()))

    @cached_property
    def all(self) -> list[Person]:
        """Those who have handed in anything or are in the class."""
        everyone = dict.fromkeys(self._by_id.values())
        return [p for p in everyone if p.is_listed or any(h.attempts for h in p.histories)]

    def with_id(self, given: Id) -> Person:
        return self._by_id[given]

    def account_of(self, history: History) -> Id:
        return self._accounts[history.student, history.lab]

    def author_of(self, history: History) -> Person:
        return self._by_id[self.account_of(history)]

    def named(self, name: str, lab: str | None = None) -> Person | None:
        """By the id in the tables, or else by any other."""
        return self._by_id[found] if (found := self.id_named(name, lab)) else None

    def id_named(self, name: str, lab: str | None = None) -> Id | None:
        for exact in (self._accounts.get((name, lab), ""), f"folder:{name}", name):
            if exact in self._by_id:
                return exact
        if name in self._by_label:
            return self._by_label[name].handle
        numbers = [moodle(each) for each in ([lab] if lab else all_labs())]
        found = self._with_text(name, [System.CANVAS, System.BRIGHTSPACE, *numbers])
        for label, person in self._by_label.items():
            if label.casefold() == name.casefold():
                found.setdefault(person, person.handle)
        if len(found) > 1:
            either = " or ".join(sorted(person.label for person in found))
            raise CourseError(f"{name} could be {either}. Name one of those.")
        return next(iter(found.values()), None)

    def suggested_for(self, person: Person) -> list[Person]:
        """Those whom only a name says that they are."""
        if person not in self._suggested:
            self._suggested[person] = self._namesakes_of(person)
        return self._suggested[person]

    def may_be_one(self, person: Person, other: Person) -> bool:
        differ = any(person.values(kind) and other.values(kind) for kind in ("login", "email"))
        return not differ and not person.is_not(other)

    def is_nameless(self, person: Person) -> bool:
        """Known only from a download or a worksheet that hides the names."""
        return not self._names.get(person)

    def disputes(self, lab: str) -> dict[Person, Person]:
        """Those whose number in the download is, on the worksheet, someone else's."""
        pairs = ((self._by_id[a], self._by_id[n]) for of, a, n in self._disputes if of == lab)
        return {author: listed for author, listed in pairs if author is not listed}

    def _person(self, given: Id) -> Person:
        if given not in self._by_id:
            kind, _, value = given.partition(":")
            if kind == "row":
                kind = given.partition(".")[0]
            is_unique = kind not in ("folder", "login", "email")
            self._by_id[given] = Person({given}, {kind: value} if is_unique else {})
        return self._by_id[given]

    def _join(self, given: Id, other: Id) -> None:
        """Unless something already says that they are two people."""
        one, two = self._person(given), self._person(other)
        if one is not two and not one.is_not(two):
            one.ids |= two.ids
            one.unique |= two.unique
            one.rows += two.rows
            self._by_id |= dict.fromkeys(two.ids, one)

    def _join_if_alike(self, given: Id, name: str, other: Id) -> bool:
        """An id under a wholly other name has passed to someone else, or is a slip."""
        rows = self._person(other).rows
        if is_alike := not rows or any(are_alike(name, row.name) for row in rows):
            self._join(given, other)
        return is_alike

    def _take_roster(self, roster: Listed) -> None:
        counts = Counter(each for row in roster.rows for each in _ids_of(row))
        for place, row in enumerate(roster.rows):
            self._person(own := row_id(roster.digest, place)).rows.append(row)
            for each in (each for each in _ids_of(row) if counts[each] == 1):
                kind, _, value = each.partition(":")
                if kind != "login":
                    self._join(own, each)
                elif not value.isdigit():
                    self._join_if_alike(own, row.name, each)
                elif not any(_differ(row, other) for other in self._person(each).rows):
                    self._join(own, each)

    def _take_numbers(self, roster: Listed, lab: str) -> None:
        for place, row in enumerate(roster.rows):
            if row.moodle_id:
                number = f"{moodle(lab)}:{row.moodle_id}"
                self._join_if_alike(row_id(roster.digest, place), row.name, number)

    def _take_origins(self, history: History) -> None:
        self._person(account := self.account_of(history))
        for origin in (origin for origin in self._personal(history) if origin.id):
            if origin.system is System.MOODLE:
                name = "" if origin.name in self._hidden else origin.name
                number = f"{moodle(history.lab)}:{origin.id}"
                if not self._join_if_alike(account, name, number):
                    self._person(account).unique.setdefault(moodle(history.lab), origin.id)
                    self._disputes.append((history.lab, account, number))
            elif origin.system is System.BLACKBOARD:
                self._join(account, login(origin.id))
            else:
                self._join(account, f"{origin.system}:{origin.id}")

    def _take_links(self, links: list[Linked]) -> None:
        for number, link in reversed(list(enumerate(links))):
            one, other = map(self._person, link.ids)
            if link.is_one_person:
                self._join(*link.ids)
            elif one is not other:
                # As if they had two ids of one kind, which nobody has.
                one.unique[f"apart {number}"], other.unique[f"apart {number}"] = link.ids

    def _describe(self, histories: list[History], rosters: list[Listed]) -> None:
        for person in self._by_id.values():
            person.rows = []  # joining has mixed their order
        for roster in rosters:
            for place, row in enumerate(roster.rows):
                self._by_id[row_id(roster.digest, place)].rows.append(row)
        for person in self._class(rosters):
            person.is_listed = True
        for history in histories:
            (person := self.author_of(history)).histories.append(history)
            person.origins[:0] = reversed(self._personal(history))
        self._by_label: dict[str, Person] = {}
        for person in sorted(dict.fromkeys(self._by_id.values()), key=lambda p: not p.histories):
            person.label = self._label(person)
            while self._by_label.setdefault(person.label, person) is not person:
                person.label += "_"

    def _class(self, rosters: list[Listed]) -> set[Person]:
        """A later roster replaces an earlier one, unless it is of another section."""
        listed, later = set[Person](), list[tuple[set[Person], set[str]]]()
        for roster in rosters:
            own = {self._by_id[row_id(roster.digest, place)] for place in range(len(roster.rows))}
            kinds = {each.partition(":")[0] for row in roster.rows for each in _ids_of(row)}
            # Two rosters with no kind of id in common would share nobody, whoever was on them.
            if all(kinds & k and 2 * len(own & p) < min(len(own), len(p)) for p, k in later):
                listed |= own
            later.append((own, kinds))
        return listed

    def _label(self, person: Person) -> str:
        if person.histories:
            first = min(person.histories, key=lambda history: not history.attempts)
            return self.account_of(first).partition(":")[2]
        if not person.rows:
            return person.handle
        row = person.rows[0]
        own = [each for each in row.logins if login(each) in person.ids]
        numbered = f"{row.name}_{row.canvas_id or row.moodle_id}".strip("_")
        return re.sub(r"^\.|/", "_", student_id(next(iter(own), numbered or "student")))

    def _namesakes_of(self, person: Person) -> list[Person]:
        def may_be(other: Person) -> bool:
            has_no_spaces = System.CANVAS in (*person.unique, *other.unique)
            is_alike = has_no_spaces or bool(self._names[person] & self._names[other])
            return is_alike and other is not person and self.may_be_one(person, other)

        alike = (
            p for name in self._names.get(person, ()) for p in self._by_letters[letters(*name)]
        )
        return sorted(filter(may_be, set(alike)), key=lambda other: other.label)

    def _with_text(self, text: str, kinds: Sequence[str]) -> dict[Person, Id]:
        """Those who have this as a login, or as an id of one of these kinds."""
        ids = [login(text), *(f"{kind}:{text}" for kind in kinds)]
        return {self._by_id[each]: each for each in ids if each in self._by_id}

    @cached_property
    def _names(self) -> dict[Person, set[tuple[str, ...]]]:
        """Each as its words."""

        def names_of(person: Person) -> Iterator[str]:
            yield from (address.partition("@")[0] for address in person.values("email"))
            for row in person.rows:  # some sites of Brightspace put a login beside the name
                yield from (f"{each} {row.name}" for each in ("", *row.logins))
            yield from (origin.name for origin in person.origins if origin.name not in self._hidden)
            for history in person.histories if not person.origins else ():
                teams = self._teams.get(history.lab or "", ())
                if not (team_of(history.origins, teams) or team_named(history.student, teams)):
                    yield history.student

        return {p: set(filter(None, map(name_words, names_of(p)))) for p in self.all}

    @cached_property
    def _by_letters(self) -> dict[str, list[Person]]:
        found = defaultdict(list)
        for person, names in self._names.items():
            for name in names:
                found[letters(*name)].append(person)
        return found

    def _personal(self, history: History) -> list[Origin]:
        """The origins that are one student's. Canvas gives a team's file a member's id."""
        own = (origin for origin in history.origins if origin.system is not System.NBGRADER)
        teams = self._teams.get(history.lab or "", ())
        return [o for o in own if o.system is System.CANVAS or not team_of([o], teams)]


def _ids_of(row: Listing) -> list[Id]:
    canvas = [f"{System.CANVAS}:{row.canvas_id}"] * bool(row.canvas_id)
    return list(dict.fromkeys([*canvas, *map(login, row.logins)]))


def _differ(one: Listing, other: Listing) -> bool:
    """Whether anything tells two rows apart. A number that they share may only count the rows."""
    for is_of_a_kind in (lambda text: "@" in text, lambda text: not re.search(r"@|^\d+$", text)):
        own, its = ({*map(login, filter(is_of_a_kind, row.logins))} for row in (one, other))
        if own and its:
            return own.isdisjoint(its)
    return bool(one.name and other.name) and name_words(one.name) != name_words(other.name)


def _moodle_origins(histories: Sequence[History]) -> dict[str | None, list[Origin]]:
    found: dict[str | None, list[Origin]] = defaultdict(list)
    for history in histories:
        found[history.lab] += [o for o in history.origins if o.system is System.MOODLE]
    return found


def _accounts(histories: Sequence[History]) -> dict[tuple[str, str | None], Id]:
    """Each history's own id, which is its folder.

    But two assignments in Moodle may give the same name and number to two people.
    """
    accounts, first_seen = {}, dict[str, datetime]()
    for history in histories:
        seen, name = history.received[0].seen, history.student
        from_moodle = any(origin.system is System.MOODLE for origin in history.origins)
        if from_moodle and history.lab and first_seen.setdefault(name, seen) != seen:
            name += f" ({history.lab[:2]})"
        accounts[history.student, history.lab] = f"folder:{name}"
    return accounts
