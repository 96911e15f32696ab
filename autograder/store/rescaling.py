"""Give the gradebook a lab's new points, so that each manual mark keeps its share of them."""

from dataclasses import replace
from pathlib import Path

from nbgrader.api import Gradebook

from autograder.store.gradebook import read_points, read_submitted, write_by_hand, write_points
from autograder.store.history import ByHand
from autograder.store.history_files import load_history, save_decisions
from course_utils.harness.points import Points


def rescale(root: Path, gradebook: Gradebook, wanted: dict[str, Points]) -> None:
    """The store gets each mark first, as it was given. So dropping a question loses none."""
    held = read_points(gradebook)
    new = {
        (lab, name): worth.points
        for lab, points in wanted.items()
        for name, worth in points.all.items()
        if (lab, name) in held and held[lab, name].max_score != worth.points
    }
    if not new:
        return
    for (student, lab), submitted in read_submitted(gradebook, None).items():
        if not (marked := {n: g for n, g in submitted.by_hand.items() if (lab, n) in new}):
            continue
        history = load_history(root, student, lab)
        by_hand = dict(history.decisions.by_hand)
        for name, given in marked.items():
            old = by_hand.get(name, ByHand())
            given = given.or_as_first_given(old)
            by_hand[name] = replace(given, answer=old.answer if given.score == old.score else "")
            write_by_hand(gradebook, submitted, name, given, new[lab, name])
        save_decisions(root, history, by_hand=by_hand)
    for place, points in new.items():
        write_points(gradebook, held[place], points)
    gradebook.db.commit()
