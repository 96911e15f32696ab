"""A download is of one assignment, so a stray notebook in it must not change another lab's mark."""

from collections import Counter

from autograder.grading.intake import Intake
from autograder.grading.results import not_graded


def keep_to_the_assignment(intake: Intake, chosen: list[str]) -> list[str]:
    """Its labs are those chosen, or else those that most students handed in. Return warnings."""
    counts = Counter(each.lab.name for each in intake.accepted)
    if not counts:
        return []
    usual = [lab for lab, count in counts.items() if 2 * count > max(counts.values())]
    labs = chosen or usual
    others = [each for each in intake.accepted if each.lab.name not in labs]
    misplaced = [result for result in intake.refused if result.lab not in labs]
    intake.accepted = [each for each in intake.accepted if each.lab.name in labs]
    intake.refused = [result for result in intake.refused if result.lab in labs]
    # Nobody is marked as lacking a lab that few handed in: their mark for it came from elsewhere.
    if not (expected := [lab for lab in labs if lab in usual]):
        return [f"Most of the download is {' and '.join(usual)}, which --lab leaves out."]

    placed = {each.student for each in intake.accepted} | {r.student for r in intake.refused}
    causes = [
        (each.student, f"The notebook is of another lab, {each.lab.name}.") for each in others
    ]
    causes += [(result.student, note) for result in misplaced for note in result.notes]
    for student in dict.fromkeys(student for student, _ in causes if student not in placed):
        own = [cause for who, cause in causes if who == student]
        intake.refused += [not_graded(student, lab, own) for lab in expected]
    warning = "{} also handed in a file that was left out. {}"
    return [warning.format(student, cause) for student, cause in causes if student in placed]
