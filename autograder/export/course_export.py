"""Write all that leaves a course: the tables, the feedback, the report and the files to upload."""

import shutil
from collections.abc import Iterator

from autograder.export.entries import Entry, entries_of
from autograder.export.feedback import feedback_page
from autograder.export.report import write_report
from autograder.export.tables import as_csv, as_json
from autograder.export.uploads import write_uploads
from autograder.intake.downloads import collected
from autograder.store.course import Course
from autograder.store.history import History
from autograder.store.students import course_roster
from autograder.store.sync import synchronise, write_receipts
from course_utils.files import write_atomically, write_if_changed
from course_utils.harness.labs import all_labs


def export_course(course: Course) -> None:
    """`course.warn` hears what a person should know before they upload the marks."""
    with course.writing:
        histories, roster = synchronise(course), course_roster(course.root)
        entries = entries_of(course, histories, roster)
        write_atomically(course.root / "grades.json", as_json(entries))
        for history in (history for history in histories if history.lab and not history.attempts):
            folder = course.notebook("feedback", history.lab or "", history.student).parent
            shutil.rmtree(folder, ignore_errors=True)
        pages = {}
        for entry in (entry for entry in entries if entry.lab):
            student, lab = place = entry.history.student, entry.history.lab or ""
            pages[place] = feedback_page(entry)
            write_if_changed(
                course.notebook("feedback", lab, student).with_suffix(".html"), pages[place]
            )
            write_receipts(course, entry.history, "feedback")
        write_report(course, histories, entries, roster.people)
        # The tables go last, because Windows refuses while a spreadsheet has one open.
        for name, each_lab in all_labs().items():
            own = [(e, pages[e.history.student, name]) for e in entries if e.history.lab == name]
            write_uploads(course, each_lab, own, roster)
        write_atomically(course.root / "grades.csv", as_csv(entries))
    for caution in dict.fromkeys(_cautions(course, histories, entries)):
        course.warn(caution)


def _cautions(course: Course, histories: list[History], entries: list[Entry]) -> Iterator[str]:
    yield from (f"{e.history.student}: {e.match.problem}" for e in entries if e.match.problem)
    if waiting := sum(len(entry.marks.unmarked) for entry in entries):
        yield f"{waiting} written answer(s) await marking, and count as 0 in the totals."
    if doubtful := sum(bool(set(entry.flags) - {"untouched"}) for entry in entries):
        yield f"{doubtful} mark(s) need a look before you upload them. See report.html."
    if waiting := _collected_and_not_seen(course, histories):
        yield f"{waiting} submission(s) that nbgrader has collected are not graded yet."


def _collected_and_not_seen(course: Course, histories: list[History]) -> int:
    seen = {(h.lab, a.origin) for h in histories for a in h.received}
    return sum(
        (folder.name, origin) not in seen
        for folder in course.collected_folders
        for origin in collected(folder.parent.name, folder).values()
    )
