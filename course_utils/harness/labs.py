"""How a lab declares its exercises, their points and their cases."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from course_utils.requirements import Requirement

Maker = Callable[[], Any]
Numbers = dict[str, float]
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Program:
    """A case's function with inputs made for it, and what its judge `prepared` from them."""

    function: Callable[..., Any]
    inputs: dict[str, Any]
    prepared: Any = None
    seed: int = 0  # from which the inputs were drawn

    @property
    def args(self) -> list[Any]:
        return list(self.inputs.values())


@dataclass(frozen=True)
class Judge:
    """A way to try an answer on a program.

    A case whose judge has `pays_after` pays in proportion to the cases of that `kind` that
    pass, so that declining nearly everything earns nearly nothing. `prepare` does the work that
    needs no answer, such as a capture. A grader does that once for a whole class.
    """

    try_on: Callable[[Any, Program], Numbers | None]
    kind: str = ""
    pays_after: str = ""
    caption: str = ""  # shown above the program, where its role would not be plain
    prepare: Callable[[Program], Any] = lambda program: None
    unit: str = ""  # of the cost by which it marks a design, if it does. See judges/costs.py
    direct: bool = False  # the function's first parameter is the answer, and has no maker

    @property
    def pays_by_itself(self) -> bool:
        return bool(self.kind) or not self.pays_after

    def gated(self, kind: str, opens: bool) -> "Judge":
        """This judge as one of that `kind` if it `opens`, or else as one that pays after it."""
        return replace(self, kind=kind) if opens else replace(self, pays_after=kind)


# The judge of a case that takes the answer as its first parameter and tests it itself.
DIRECT = Judge(lambda answer, program: program.function(answer, *program.args), direct=True)


@dataclass(frozen=True)
class Case:
    """One trial of an answer. Its function's name is its name, and the docstring is its hint."""

    function: Callable[..., Any]
    judge: Judge
    makers: Mapping[str, Maker]
    hint: str
    weight: float = 1
    margin: float = 0
    hidden: bool = False
    requires: tuple[Requirement, ...] = ()
    forbids: tuple[str, ...] = ()
    sibling: "Case | None" = None  # of a hidden case: the visible one of its kind
    is_private: bool = False  # it is an instructor's, and may have the name of one of ours

    @property
    def name(self) -> str:
        return self.function.__name__.replace("_", " ")

    @property
    def id(self) -> str:
        if not self.hidden:
            return self.name
        return f"{self.name} ({'private' if self.is_private else 'hidden'})"

    @property
    def is_new(self) -> bool:
        """Whether its program is one that no student has seen."""
        return self.sibling is not None and self.sibling.function is not self.function

    def make_program(self, seed: int = 0) -> Program:
        names = list(inspect.signature(self.function).parameters)
        if self.judge.direct:
            names = names[1:]
        return Program(self.function, {name: self.makers[name]() for name in names}, seed=seed)


@dataclass
class Exercise:
    """One name that the student defines."""

    name: str
    points: int
    makers: Mapping[str, Maker]
    cases: list[Case] = field(default_factory=list)
    requires: tuple[Requirement, ...] = ()
    forbids: tuple[str, ...] = ()  # see `Lab.exercise`
    has_one_form: bool = False  # honest answers come out the same, so none is taken for a copy
    rules: dict[Callable[..., Any], str] = field(default_factory=dict)  # see `rule`

    def case(
        self, judge: Judge = DIRECT, *, weight: float = 1, margin: float = 0, **makers: Maker
    ) -> Callable[[Function], Function]:
        """Declare a visible case. Keywords say how to make the parameters of those names.

        `margin` is how far, relatively, the numbers it returns may be from the reference's.
        """

        def declare(function: Function) -> Function:
            inputs = {**self.makers, **makers}
            hint = " ".join((function.__doc__ or "").split())
            case = Case(function, judge, inputs, hint, weight, margin)
            self._add(replace(case, requires=self.requires, forbids=self.forbids))
            return function

        return declare

    def like(
        self, sibling: Callable[..., Any], judge: Judge | None = None, **makers: Maker
    ) -> Callable[[Function], Function]:
        """Declare a hidden case of a visible one's kind. What it leaves out, it inherits."""
        model = next((case for case in self.cases if case.function is sibling), None)
        if model is None:
            raise ValueError(f"{sibling.__name__} is not a visible case of {self.name}.")

        def declare(function: Function) -> Function:
            case = replace(model, function=function, judge=judge or model.judge, hidden=True)
            self._add(replace(case, makers={**model.makers, **makers}, sibling=model))
            return function

        return declare

    def again(self, *siblings: Callable[..., Any]) -> None:
        """Run visible cases (by default all) once more, hidden, on inputs from the course seed."""
        for function in siblings or [case.function for case in self.cases if not case.hidden]:
            declare = self.like(function)
            declare(function)  # as its own hidden sibling

    def rule(self, words: str, *functions: Callable[..., Any]) -> None:
        """Say which sentence of the lesson these cases test, by a few words that only it has.

        A hidden case that is not named here has its visible sibling's rule. If none is named, the
        rule is that of all the visible cases.
        """
        every = (case.function for case in self.cases if not case.hidden)
        self.rules |= dict.fromkeys(functions or every, words)

    def rule_of(self, case: Case) -> str:
        inherited = self.rule_of(case.sibling) if case.sibling else ""
        return self.rules.get(case.function, inherited)

    def _add(self, case: Case) -> None:
        if any(other.id == case.id for other in self.cases):
            raise ValueError(f"{self.name} has two cases named {case.id!r}.")
        self.cases.append(case)


@dataclass
class Lab:
    """A notebook's exercises and written questions. `makers` make case inputs by name."""

    name: str
    makers: Mapping[str, Maker] = field(default_factory=dict)
    requires: tuple[Requirement, ...] = ()
    exercises: dict[str, Exercise] = field(default_factory=dict)
    questions: dict[str, int] = field(default_factory=dict)
    uses: tuple[Requirement, ...] = ()  # without one of these, its cases just ask for less

    @property
    def module(self) -> str:
        """The lab's name without its number, which names its module in each package."""
        return self.name.partition("_")[2]

    @property
    def points(self) -> int:
        """The autograded points."""
        return sum(exercise.points for exercise in self.exercises.values())

    @property
    def visible_cases(self) -> list[Case]:
        return [case for each in self.exercises.values() for case in each.cases if not case.hidden]

    def exercise(
        self,
        name: str,
        points: int,
        requires: tuple[Requirement, ...] | None = None,
        forbids: tuple[str, ...] = (),
    ) -> Exercise:
        """Declare an exercise. It may need less of the machine than the whole lab does.

        It `forbids` the functions or classes that would do its job, each as "module:name". While
        a case runs they do nothing. "module:Class.method()" forbids only a call
        with no arguments.
        """
        needed = self.requires if requires is None else requires
        self.exercises[name] = Exercise(name, points, self.makers, requires=needed, forbids=forbids)
        return self.exercises[name]

    def question(self, name: str, points: int) -> None:
        """Declare a written question, which a person marks."""
        self.questions[name] = points

    def copy(self) -> "Lab":
        """A lab to which hidden cases can be added without `check` seeing them."""
        copies = {
            name: replace(exercise, cases=list(exercise.cases), rules=dict(exercise.rules))
            for name, exercise in self.exercises.items()
        }
        return replace(self, exercises=copies)

    def with_private_cases_of(self, other: "Lab") -> "Lab":
        """A copy that also has the hidden cases of another copy of this lab."""
        merged = self.copy()
        for name, exercise in merged.exercises.items():
            theirs = other.exercises[name]
            exercise.cases += [replace(c, is_private=True) for c in theirs.cases if c.hidden]
            exercise.rules = theirs.rules | exercise.rules
        return merged
