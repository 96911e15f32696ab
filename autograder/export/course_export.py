"""Write all that leaves a course: the tables, the feedback, the report and the files to upload."""

import shutil

from autograder.export.cautions import cautions
from autograder.export.entries import Entry, entries_of
from autograder.export.feedback import feedback_page
from autograder.export.report import write_report
from autograder.export.tables import as_csv, as_json
from autograder.export.term import PAGE, TABLE, term_of, term_page, term_table
from autograder.export.uploads import write_uploads
from autograder.store.course import Course
from autograder.store.students import course_roster
from autograder.store.sync import synchronise, write_receipts
from course_utils.files import write_atomically, write_if_changed
from course_utils.harness.catalogue import all_labs


def export_course(course: Course) -> None:
    """`course.warn` hears what a person should know before they upload the marks."""
    with course.writing:
        histories, roster = synchronise(course), course_roster(course.root)
        entries = entries_of(course, histories, roster)
        write_atomically(course.root / "grades.json", as_json(entries))
        pages = _write_feedback(course, entries)
        write_report(course, entries, roster.people)
        term = term_of(entries, roster.people)
        write_atomically(course.root / PAGE, term_page(term, course))
        # The tables go last, because Windows refuses while a spreadsheet has one open.
        for name, each_lab in all_labs().items():
            own = [(e, pages[e.student, name]) for e in entries if e.history.lab == name]
            write_uploads(course, each_lab, own, roster)
        write_atomically(course.root / "grades.csv", as_csv(entries))
        write_atomically(course.root / TABLE, term_table(term))
    for caution in dict.fromkeys(cautions(course, histories, entries, roster)):
        course.warn(caution)


def _write_feedback(course: Course, entries: list[Entry]) -> dict[tuple[str, str], str]:
    """Return the pages by student and lab. Whoever has no mark any more loses their page."""
    pages = {}
    for entry in (entry for entry in entries if entry.lab):
        student, lab = place = entry.student, entry.history.lab or ""
        pages[place] = feedback_page(entry)
        write_if_changed(
            course.notebook("feedback", lab, student).with_suffix(".html"), pages[place]
        )
        write_receipts(course, entry.credit, "feedback")
    for folder in list((course.root / course.directory.feedback_directory).glob("*/*/")):
        if folder.name in all_labs() and (folder.parent.name, folder.name) not in pages:
            shutil.rmtree(folder)
    return pages
