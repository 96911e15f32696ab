"""Write a class and its roster for `make demo`: `python -m tests.support.sample_class FOLDER`."""

import random
import sys
from pathlib import Path

from course_utils.harness.catalogue import all_labs
from tests.answers import answers_of
from tests.support.notebooks import cell_of, handed_in, save


def sample_notebooks(lab):
    """One notebook for each kind of work, named after it."""
    answers = answers_of(lab)
    other_style = {answer.exercise: answer.source for answer in answers if answer.is_right}
    mistaken = {answer.exercise: answer.source for answer in reversed(answers) if answer.fails}
    first, *later = lab.exercises
    return {
        "right": handed_in(lab),
        "right-in-another-style": handed_in(lab, **other_style),
        "partly-right": handed_in(
            lab, solved=False, **{first: other_style[first], later[0]: mistaken[later[0]]}
        ),
        "wrong": handed_in(lab, **mistaken),
        "empty": handed_in(lab, solved=False),
    }


def distinct_answers(lab, count):
    """Answers for a class in which no two students agree on every exercise. 70% are right."""
    chance, choices, students = random.Random(0), {}, {}
    for name in lab.exercises:
        answers = [answer for answer in answers_of(lab) if answer.exercise == name]
        right = [cell_of(handed_in(lab), name).source, *(a.source for a in answers if a.is_right)]
        choices[name] = right, [answer.source for answer in answers if answer.fails]
    while len(students) < count:
        own = {name: chance.choice(kinds[chance.random() > 0.7]) for name, kinds in choices.items()}
        students[tuple(own.values())] = own
    return list(students.values())


def write_class(folder):
    for lab in all_labs().values():
        for student, notebook in sample_notebooks(lab).items():
            save(notebook, folder / "submissions" / student / f"{lab.name}.ipynb")
    students = [*sorted(path.name for path in (folder / "submissions").iterdir()), "absent"]
    rows = [f"{student},{number}" for number, student in enumerate(students, start=101)]
    (folder / "roster.csv").write_text("\n".join(["Username,Canvas ID", *rows, ""]))


if __name__ == "__main__":
    write_class(Path(sys.argv[1]))
