"""What `run_autograder` runs: grade `submission/`, and write `results/results.json`."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from autograder.engine.grader import Grader
from autograder.intake.submissions import HandIn, submission_for
from autograder.results import ExerciseResult, Result, not_graded
from autograder.store.settings import read_settings
from course_utils.files import write_atomically
from course_utils.harness.outcomes import Status
from course_utils.notes import FOR_STAFF, as_sentences, notes_on
from course_utils.sandbox.workers import Workers

Json = dict[str, Any]


def grade(root: Path, lab: str) -> Result:
    try:
        with Workers() as workers:
            private = tuple(str((root / name).resolve()) for name in ("source", "submission"))
            trial = replace(read_settings(root / "source"), private=private)
            submission = submission_for(HandIn("student", [root / "submission"]), lab)
            if not submission.copies:
                return not_graded("student", lab, submission.notes)
            return Grader(trial, workers, warn=print).grade_best(submission)
    except Exception as error:
        return not_graded("student", lab, notes_on(error))


def as_results(result: Result) -> Json:
    """All of it is marked as text, since Gradescope's default for the top would render HTML."""
    formats = dict.fromkeys(("output_format", "test_output_format", "test_name_format"), "text")
    notes = [str(note) for note in result.notes if note.kind not in FOR_STAFF]
    if not result.graded:  # Gradescope requires a score
        notes.insert(0, "NOT GRADED. The 0 is not a mark. Submit again, or ask your instructor.")
    tests = [_exercise(name, exercise) for name, exercise in result.exercises.items()]
    for name, text in result.written.items():
        shown = {"output": text or "No answer was found.", "status": "passed" if text else "failed"}
        tests.append({"name": f"{name}: a written answer, which a person marks", **shown})
    if for_staff := as_sentences(note for note in result.notes if note.kind in FOR_STAFF):
        tests.append(
            {"name": "Tampering", "output": for_staff, "status": "failed", "visibility": "hidden"}
        )
    extra = {"extra_data": {"status": result.status}}
    return {"score": result.score, "output": "\n".join(notes), "tests": tests, **formats, **extra}


def _exercise(name: str, exercise: ExerciseResult) -> Json:
    parts = [exercise.tally]
    for case in exercise.failures if exercise.status != Status.NOT_ATTEMPTED else []:
        title = f"FAILED  {case.name}{' (hidden case)' * case.hidden}"
        hint = case.hint and f"About this case: {case.hint}"
        rule = case.rule and f"The lesson says: {case.rule}"
        lines = [title, case.kinship, case.program, case.detail, rule, hint]
        parts.append("\n".join(filter(None, lines)))
    marks = {"score": exercise.score, "max_score": exercise.max_score}
    return {"name": name, **marks, "output": "\n\n".join(parts)}


if __name__ == "__main__":
    _root, _lab = Path(sys.argv[1]), sys.argv[2]
    write_atomically(_root / "results" / "results.json", json.dumps(as_results(grade(_root, _lab))))
