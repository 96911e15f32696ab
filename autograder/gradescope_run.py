"""What `run_autograder` runs: grade `submission/`, and write `results/results.json`."""

import json
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from autograder.engine.grader import Grader
from autograder.intake.submissions import HandIn, submission_for
from autograder.results import ExerciseResult, FailedCase, Result, not_graded
from autograder.store.settings import Settings, read_settings
from course_utils.files import write_atomically
from course_utils.harness import own_labs
from course_utils.harness.catalogue import all_labs
from course_utils.harness.outcomes import Status
from course_utils.harness.points import Worth
from course_utils.notebook.notes import FOR_STAFF, as_sentences, notes_on
from course_utils.notebook.references import rubric, written_reference
from course_utils.sandbox.workers import Workers

USER = "nobody"
SECONDS_IN_HAND = 30  # of Gradescope's time: for its own start, and for writing the results

Json = dict[str, Any]


def grade(root: Path, lab: str, started: float | None = None) -> Result:
    """Gradescope shows nothing if its time runs out, so grading stops before then.

    `started` is when its clock did, by `time.monotonic`.
    """
    try:
        with Workers() as workers:
            settings = _settings_in(root)
            seconds = 60 * settings.gradescope.minutes - SECONDS_IN_HAND
            trial = replace(
                settings.trial(root),
                private=tuple(str((root / name).resolve()) for name in ("source", "submission")),
                user=USER,
                must_confine=False,  # the container holds nothing else, and is thrown away
                deadline=(time.monotonic() if started is None else started) + seconds,
            )
            submission = submission_for(HandIn("student", [root / "submission"]), lab)
            if not submission.copies:
                return not_graded("student", lab, submission.notes)
            grader = Grader(trial, workers, warn=print)
            grader.reference(lab)  # first, so that it is the student who has the time that is left
            return grader.grade_best(submission)
    except Exception as error:
        return not_graded("student", lab, notes_on(error))


def as_results(result: Result, settings: Settings | None = None) -> Json:
    """All of it is marked as text, since Gradescope's default for the top would render HTML."""
    formats = dict.fromkeys(("output_format", "test_output_format", "test_name_format"), "text")
    notes = [str(note) for note in result.notes if note.kind not in FOR_STAFF]
    tests: list[Json] = []
    if result.graded:
        settings = settings or Settings(seed=0)
        result = result.out_of(settings.points(all_labs()[result.lab or ""]))
        tests += _tests(result, settings)
    else:  # Gradescope requires a score
        notes.insert(0, "NOT GRADED. The 0 is not a mark. Submit again, or ask your instructor.")
    extra = {"extra_data": {"status": result.status, "version": result.version}}
    return {"score": result.score, "output": "\n".join(notes), "tests": tests, **formats, **extra}


def _tests(result: Result, settings: Settings) -> Iterator[Json]:
    lab = all_labs()[result.lab or ""]
    points, visibility = settings.points(lab), settings.gradescope.visibility
    for name, exercise in result.exercises.items():
        worth = points.all[name]
        marked = _exercise(name, exercise, worth, with_hidden_cases=visibility != "hidden")
        if visibility == "visible":
            yield marked
        else:
            yield _visible_part(name, exercise, len(lab.exercises[name].cases))
            # Under "hidden", Gradescope would still show the total, which can be probed too.
            yield marked | {"visibility": visibility.replace("hidden", "after_published")}
    for name, text in result.written.items():
        title = f"{name}: a written answer, which a person marks ({points.all[name]})"
        shown = {"output": text or "No answer was found.", "status": "passed" if text else "failed"}
        guide = [written_reference(lab.module, name), "An equal share for each of these:"]
        guide += [f"- {criterion}" for criterion in rubric(lab.module, name)]
        yield {"name": title, **shown}
        yield _for_staff(f"{name}: model answer and rubric", "\n".join(guide), "passed")
    if tampering := as_sentences(note for note in result.notes if note.kind in FOR_STAFF):
        yield _for_staff("Tampering", tampering, "failed")


def _exercise(name: str, exercise: ExerciseResult, worth: Worth, with_hidden_cases: bool) -> Json:
    failures = [case for case in exercise.failures if with_hidden_cases or not case.hidden]
    title = f"{name} ({worth})" if worth.out_of == 0 else name
    output = "\n\n".join([exercise.tally, *map(_failure, failures)])
    return {"name": title, "score": exercise.score, "max_score": worth.out_of, "output": output}


def _visible_part(name: str, exercise: ExerciseResult, cases: int) -> Json:
    """It has no score, and says only what `check` would."""
    failures = [case for case in exercise.failures if not case.hidden]
    passed = 0 if exercise.status == Status.NOT_ATTEMPTED else cases - len(failures)
    output = "\n\n".join([f"{passed} of {cases} visible cases pass", *map(_failure, failures)])
    status = "passed" if passed == cases else "failed"
    return {"name": f"{name}: visible cases", "output": output, "status": status}


def _failure(case: FailedCase) -> str:
    title = f"FAILED  {case.name}{' (hidden case)' * case.hidden}"
    hint = case.hint and f"About {'that' if case.hidden else 'this'} case: {case.hint}"
    rule = case.rule and f"The lesson says: {case.rule}"
    parts = (
        [case.detail, rule, case.kinship, case.program]
        if case.hidden
        else [case.program, case.detail]
    )
    return "\n".join(filter(None, [title, *parts, hint]))


def _for_staff(name: str, output: str, status: str) -> Json:
    return {"name": name, "output": output, "status": status, "visibility": "hidden"}


def _settings_in(root: Path) -> Settings:
    own_labs.use(own_labs.OwnLabs.at(root / "source" / own_labs.FOLDER))
    return read_settings(root / "source")


def main(root: Path, lab: str) -> None:
    def write(result: Result, settings: Settings | None = None) -> None:
        write_atomically(
            root / "results" / "results.json", json.dumps(as_results(result, settings))
        )

    write(not_graded("student", lab, []))  # in case this process is killed
    age = time.time() - psutil.Process().create_time()
    result = grade(root, lab, started=time.monotonic() - age)
    write(result, _settings_in(root) if result.graded else None)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
