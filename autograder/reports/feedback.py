"""One self-contained page for a submission."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from autograder.grading.results import FailedCase, Result
from autograder.reports.marks import Marks, total
from course_utils.checking.report import with_code_spans

_PAGES = Environment(
    loader=PackageLoader("autograder.reports"), autoescape=True, undefined=StrictUndefined
)
_PAGES.filters |= {"points": lambda value: f"{value:g}", "prose": with_code_spans}


def feedback_page(result: Result, marks: Marks) -> str:
    page = _PAGES.get_template("feedback.html")
    return page.render(result=result, marks=marks, score=total(marks.exercises), grouped=_grouped)


def _grouped(failures: list[FailedCase]) -> list[list[FailedCase]]:
    """A case has no hint if the fault is a general one. Cases with the same one go together."""
    groups: dict[object, list[FailedCase]] = {}
    for case in failures:
        groups.setdefault(case if case.hint else case.detail, []).append(case)
    return list(groups.values())
