"""Write all that leaves a course: the tables, the feedback, the report and the files to upload."""

import shutil

from autograder.export.cautions import cautions
from autograder.export.entries import Entry, entries_of
from autograder.export.feedback import feedback_page
from autograder.export.report import write_report
from autograder.export.summary import changes, summary
from autograder.export.tables import as_csv, as_json
from autograder.export.term import PAGE, TABLE, term_of, term_page, term_table
from autograder.export.uploads import write_uploads
from autograder.store.course import Course
from autograder.store.formgrader import write_receipts
from autograder.store.sync import synchronise
from course_utils.files import write_atomically
from course_utils.harness.catalogue import all_labs
from course_utils.notebook.notes import printable


def export_course(course: Course) -> None:
    """It prints which marks are final, which are held, and which have changed."""
    with course.writing:
        record, marks = synchronise(course)
        entries = entries_of(marks, course.root)
        pages = {entry: write_feedback(course, entry) for entry in entries if has_feedback(entry)}
        # The uploads go first. If a later write fails, they are not the ones that are out of date.
        for lab in all_labs():
            write_uploads(course, lab, {e: page for e, page in pages.items() if e.lab == lab})
        exported, changed = changes(marks, record.journal)
        print(printable("\n".join([*summary(entries), *changed])), flush=True)
        record.journal.add(exported)
        _remove_other_feedback(course, {(entry.student, entry.lab) for entry in pages})
        write_report(course, entries)
        term = term_of(entries, record.people.all)
        write_atomically(course.root / PAGE, term_page(term, course))
        write_atomically(course.root / "grades.json", as_json(entries))
        # These go last, because Windows refuses while a spreadsheet has one open.
        write_atomically(course.root / "grades.csv", as_csv(entries))
        write_atomically(course.root / TABLE, term_table(term))
    for caution in cautions(record, marks):
        course.warn(caution)


def has_feedback(entry: Entry) -> bool:
    return entry.lab is not None and not entry.is_absent


def write_feedback(course: Course, entry: Entry) -> str:
    """Return the page."""
    path = course.notebook("feedback", entry.lab or "", entry.student).with_suffix(".html")
    write_atomically(path, page := feedback_page(entry), flush=False)
    write_receipts(course, entry)
    return page


def _remove_other_feedback(course: Course, kept: set[tuple[str, str | None]]) -> None:
    for folder in list((course.root / course.directory.feedback_directory).glob("*/*/")):
        if folder.name in all_labs() and (folder.parent.name, folder.name) not in kept:
            shutil.rmtree(folder)
