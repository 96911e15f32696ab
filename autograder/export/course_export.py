"""Write all that leaves a course: the tables, the feedback, the report and the files to upload."""

from autograder.export.marks import Entry, read_entries
from autograder.export.pages import REPORT, class_report, feedback_page
from autograder.export.tables import as_csv, as_json
from autograder.export.uploads import write_uploads
from autograder.store.course import Course
from autograder.store.recording import copy_receipts
from autograder.store.students import course_roster
from course_utils.files import write_atomically
from course_utils.harness.labs import all_labs


def export_course(course: Course) -> list[str]:
    """Return what a person should know before they upload the marks."""
    with course.gradebook() as gradebook:
        entries = read_entries(course, gradebook)
    write_atomically(course.root / "grades.json", as_json(entries))
    for result, marks in ((entry.result, entry.marks) for entry in entries):
        if result.lab is not None:
            page = course.notebook("feedback", result.lab, result.student).with_suffix(".html")
            write_atomically(page, feedback_page(result, marks))
            copy_receipts(course, "feedback", result.lab, result.student)
    write_atomically(course.root / REPORT, class_report(entries, course_roster(course)))
    # The tables go last, because Windows refuses while a spreadsheet has one open.
    for lab in all_labs().values():
        write_uploads(course.root, lab, [e for e in entries if e.result.lab == lab.name])
    write_atomically(course.root / "grades.csv", as_csv(entries))
    return _cautions(entries)


def _cautions(entries: list[Entry]) -> list[str]:
    cautions = [f"{e.result.student}: {e.match.problem}" for e in entries if e.match.problem]
    going_back = [e for e in entries if e.match.canvas_id or e.match.moodle_id]
    if waiting := sum(entry.awaits_marking for entry in going_back):
        cautions.append(f"{waiting} written answer(s) await marking, and count as 0 in upload/.")
    return list(dict.fromkeys(cautions))
