"""The page that a student gets back. Like the report, it needs no other file and runs no script."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from autograder.export.entries import Entry
from autograder.results import FailedCase
from autograder.store.marks import Marks
from autograder.store.written_answers import as_html
from course_utils.harness.report import with_code_spans
from course_utils.notes import FOR_STAFF, printable


def _days(count: int) -> str:
    return "1 day" if count == 1 else f"{count} days"


PAGES = Environment(
    loader=PackageLoader("autograder.export"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
PAGES.globals["as_html"] = as_html
PAGES.filters |= {
    "points": lambda value: "" if value is None else f"{value:g}",
    "days": _days,
    "prose": with_code_spans,
    "printable": printable,
}


def feedback_page(entry: Entry) -> str:
    notes = [note for note in entry.result.notes if note.kind not in FOR_STAFF]
    page = PAGES.get_template("feedback.html")
    return page.render(
        entry=entry,
        result=entry.result,
        marks=entry.marks,
        notes=notes,
        grouped=_grouped,
        adjustments=adjustments(entry.marks),
    )


def adjustments(marks: Marks) -> list[str]:
    """Sentences on why the total is not just the sum of the marks."""
    if marks.override is not None:
        return [f"The work earned {marks.earned:g}. The instructor has set the total."]
    if not marks.days_late:
        return []
    free = f", {marks.free_days} of them free" * bool(marks.free_days)
    return [f"{_days(marks.days_late)} late{free}. Late penalty: {marks.late_penalty:g}."]


def _grouped(failures: list[FailedCase]) -> list[list[FailedCase]]:
    """A case has no hint if the fault is a general one. Cases with the same one go together."""
    groups: dict[object, list[FailedCase]] = {}
    for case in failures:
        groups.setdefault(case if case.hint else case.detail, []).append(case)
    return list(groups.values())
