"""nbgrader's ways in to the store, the grading engine, the feedback page and the tables."""

import glob
import re
from pathlib import Path
from typing import Any

from nbconvert.exporters import Exporter
from nbgrader.api import Gradebook
from nbgrader.converters.base import NbGraderException
from nbgrader.plugins import ExportPlugin

from autograder.engine.grader import Grader
from autograder.export.course_export import has_feedback, write_feedback
from autograder.export.entries import Entry, entries_of
from autograder.export.summary import summary
from autograder.export.tables import as_csv
from autograder.grade.batch import Task, grade_batch, take_submissions
from autograder.intake.downloads import collected
from autograder.intake.submissions import HandIn, submission_for
from autograder.results import Submission
from autograder.store.course import Course, open_course
from autograder.store.history import History
from autograder.store.sync import synchronise
from course_utils.errors import CourseError
from course_utils.files import write_atomically
from course_utils.harness.catalogue import all_labs
from course_utils.notebook.notes import as_sentences
from course_utils.sandbox.workers import Workers, cores


class _InTheConvertersPlace(Exporter):
    """An exporter is all that a configuration can put into one of nbgrader's converters.

    This one takes over the converter's whole loop, which would go by names and timestamps alone,
    and would write to the gradebook as a marker does.
    """

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        converter: Any = self.parent
        converter.convert_notebooks = self._convert_all
        self._places, self._force = converter.coursedir, converter.force

    def convert(self, course: Course) -> None:
        raise NotImplementedError

    def _convert_all(self) -> None:
        try:
            self.convert(_course_of(self))
        except CourseError as error:
            self.log.error("%s", error)
            raise NbGraderException(str(error)) from None

    def _chosen(self, step: str) -> list[tuple[Path, str, str]]:
        """The folders of this step that the command is about, each with its student and lab."""
        places = self._places
        pattern = places.format_path(step, "(?P<student>.+)", "(?P<lab>.+)", escape=True)
        paths = glob.glob(places.format_path(step, places.student_id, places.assignment_id))  # noqa: PTH207
        found = filter(None, (re.fullmatch(pattern, p) for p in sorted(paths) if Path(p).is_dir()))
        wanted = (m for m in found if m["student"] not in places.student_id_exclude.split(","))
        return [(Path(m[0]), m["student"], m["lab"]) for m in wanted if m["lab"] in all_labs()]


class GradingExporter(_InTheConvertersPlace):
    def convert(self, course: Course) -> None:
        chosen = self._chosen(self._places.submitted_directory)
        with course.lock(), Workers() as workers:
            known = {
                (history.student, history.lab): history for history in course.record().histories
            }
            submissions = [
                submission_for(HandIn(student, [folder], collected(student, folder)), lab)
                for folder, student, lab in chosen
            ]
            new = [
                s
                for s in submissions
                if not _is_dealt_with(s, known.get((s.student, s.lab)), self._force)
            ]
            tasks = take_submissions(course, new, self._force)
            grade_batch(
                tasks, course, Grader(course.trial, workers, self.log.warning), self._tell, cores()
            )
        synchronise(course)
        if failed := [
            t for t in tasks if t.failures or not any(a.is_graded for a in t.history.attempts)
        ]:
            raise CourseError(f"Not graded: {', '.join(task.history.student for task in failed)}.")

    def _tell(self, task: Task) -> None:
        student, result = task.history.student, task.last.result
        if causes := task.failures or ([] if result.graded else result.notes):
            self.log.warning("%s, %s: not graded. %s", student, result.lab, as_sentences(causes))
        else:
            self.log.info("%s, %s: graded", student, result.lab)


class FeedbackExporter(_InTheConvertersPlace):
    def convert(self, course: Course) -> None:
        entries = _entries(course)
        chosen = {
            (student, lab) for _, student, lab in self._chosen(self._places.autograded_directory)
        }
        for entry in filter(has_feedback, entries):
            if any(
                (history.student, history.lab) in chosen for history in entry.work.party.histories
            ):
                write_feedback(course, entry)


class TableExport(ExportPlugin):
    """`nbgrader export` writes the rows of grades.csv that have a final mark."""

    def export(self, gradebook: Gradebook) -> None:
        students, labs = set(map(str, self.student)), set(map(str, self.assignment))
        chosen = [
            entry
            for entry in _entries(_course_of(self))
            if (not students or entry.student in students) and (not labs or entry.lab in labs)
        ]
        final = [entry for entry in chosen if not entry.holds and not entry.is_excused]
        write_atomically(Path(self.to or "grades.csv"), as_csv(final))
        self.log.warning("%s", "\n".join(summary(chosen)))


def _course_of(plugin: Any) -> Course:
    return open_course(Path(plugin.parent.coursedir.root), plugin.log.warning)


def _entries(course: Course) -> list[Entry]:
    return entries_of(synchronise(course)[1], course.root)


def _is_dealt_with(submission: Submission, history: History | None, force: bool) -> bool:
    """What was withdrawn stays so."""
    if force or history is None:
        return False
    kept = [file for attempt in history.received for file in attempt.files]
    is_all_kept = all(any(each.is_same_as(file) for each in kept) for file in submission.files)
    standing = [attempt for file in submission.files for attempt in history.attempts_with(file)]
    has_a_mark = any(attempt.is_graded for attempt in history.attempts) or not history.attempts
    return is_all_kept and has_a_mark and not any(attempt.awaits_grading for attempt in standing)
