"""The page that a student gets back. Like the report, it needs no other file and runs no script."""

from datetime import UTC, datetime

from jinja2 import Environment, PackageLoader, StrictUndefined

from autograder.export import account
from autograder.export.entries import Entry
from autograder.results import FailedCase
from autograder.store.written_answers import as_html
from course_utils.harness.report import with_code_spans
from course_utils.notebook.notes import FOR_STAFF, printable

PAGES = Environment(
    loader=PackageLoader("autograder.export"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
PAGES.globals |= {"as_html": as_html, "account": account}
PAGES.filters |= {
    "points": lambda value: "" if value is None else f"{value:g}",
    "prose": with_code_spans,
    "printable": printable,
}


def render(template: str, zone: str | None, **values: object) -> str:
    """Each page says when it was made."""
    made = account.moment(datetime.now(UTC).replace(second=0), zone)
    return PAGES.get_template(template).render(made=made, **values)


def feedback_page(entry: Entry, for_the_team: bool = False) -> str:
    """A page for the whole team leaves out what is one member's own business."""
    return render(
        "feedback.html",
        entry.work.record.zone,
        entry=entry,
        result=entry.result,
        notes=[note for note in entry.result.notes if note.kind not in FOR_STAFF],
        grouped=_grouped,
        for_the_team=for_the_team,
    )


def _grouped(failures: list[FailedCase]) -> list[list[FailedCase]]:
    """A case has no hint if the fault is a general one. Cases with the same one go together."""
    groups: dict[object, list[FailedCase]] = {}
    for case in failures:
        groups.setdefault(case if case.hint else case.detail, []).append(case)
    return list(groups.values())
