"""Due dates, extensions and the late policy, and their agreement with nbgrader's gradebook."""

from datetime import datetime, timedelta

import pytest

from course_utils.harness.catalogue import lab_named
from tests.support.courses import column, export, grade, new_course, page, rows, text_of
from tests.support.downloads import collected, table
from tests.support.hard_submissions import LAB
from tests.support.messages import mentions
from tests.support.stub_engine import worth

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("stubbed")]

# Work is collected at 09:00 UTC on a day of January. This is 05:00 UTC on the 2nd.
DUE = {"due": "2026-01-02 00:00"}
POLICY = {"time_zone": "America/New_York", "late": {"percent_per_day": 10, "max_percent": 25}}


def course_with(tmp_path, days, lab_settings=DUE, **settings):
    course = new_course(tmp_path / "course", **POLICY | settings, labs={"02": lab_settings})
    for student, day in days.items():
        collected(tmp_path / "in", student, worth(20), day)
    grade(tmp_path / "in", course)
    return course


def test_each_day_begun_costs_its_share_up_to_the_cap(tmp_path):
    course = course_with(tmp_path, {"early": 1, "hours": 2, "two": 3, "week": 9})
    assert column(course, "total") == {
        "early": "20",
        "hours": "17.8",
        "two": "15.6",
        "week": "14.5",
    }
    assert list(column(course, "days_late").values()) == ["0", "1", "2", "8"]
    assert "4.4 (2 days late)" in page(course, "two")
    with course.gradebook() as gradebook:
        work = gradebook.find_submission(LAB.name, "two")
        assert work.duedate == datetime(2026, 1, 2, 5)
        assert work.notebooks[0].late_submission_penalty == 4.4
    export(
        course, **POLICY | {"late": {"percent_per_day": 10, "grace_minutes": 241}}, labs={"02": DUE}
    )
    assert list(column(course, "days_late").values()) == ["0", "0", "1", "7"]


def test_a_date_that_is_taken_out_of_course_json_leaves_the_gradebook(tmp_path):
    extended = DUE | {"extensions": {"A": 2, "b": "2026-01-03 00:00"}}
    course = course_with(tmp_path, {"a": 3, "b": 3, "c": 3}, extended)
    with course.gradebook() as gradebook:
        assert gradebook.find_submission(LAB.name, "a").extension == timedelta(days=2)
        gradebook.grant_extension(LAB.name, "c", days=5)
    export(course)
    assert column(course, "days_late") == {"a": "0", "b": "1", "c": "0"}
    export(course, **POLICY, labs={"02": DUE})
    assert column(course, "days_late") == {"a": "2", "b": "2", "c": "0"}
    export(course, **POLICY)
    assert set(column(course, "total").values()) == {"20"}
    with course.gradebook() as gradebook:
        assert gradebook.find_assignment(LAB.name).duedate is None


def test_course_json_has_the_last_word_over_formgrader_and_says_so(tmp_path):
    course = course_with(tmp_path, {"a": 3})
    with course.gradebook() as gradebook:
        gradebook.update_or_create_assignment(LAB.name, duedate="2027-01-01 00:00:00 UTC")
    assert mentions(export(course).stderr, "gradebook", "2027-01-01")
    assert column(course, "days_late") == {"a": "2"}


def test_free_days_go_to_the_lab_that_was_due_first(tmp_path):
    first = lab_named("03")
    late = {"late": {"percent_per_day": 10, "free_days": 3}}
    labs = {"02": {"due": "2026-01-05 00:00"}, "03": DUE}
    course = new_course(tmp_path / "course", **POLICY | late, labs=labs)
    grade(collected(tmp_path / "one", "a", worth(20), 6), course)
    assert column(course, "total") == {"a": "20"}
    grade(collected(tmp_path / "two", "a", worth(20, lab=first), 3, first), course)
    assert [row["total"] for row in rows(course).values()] == ["17.8", "20"]
    header, row = table(course.root / "term.csv")
    shown = dict(zip(header, row, strict=True))
    assert [shown[c] for c in ("late_days", "free_days_used", "total")] == ["4", "3", "37.8"]


def test_a_time_that_is_entered_is_of_one_attempt(term):
    term.set(DUE, **POLICY)
    term.download(500, worth(20))
    term.set(DUE | {"handed_in": {"1": "2026-01-03 12:00"}}, **POLICY)
    term.download(600, worth(18), late=True)
    assert term.outcome == 13.6
    assert "1 on time 20 does not count 2 2026-01-03 12:00 EST 13.6 (18 less" in text_of(
        term.course.notebook("feedback", LAB.name, "a_1").with_suffix(".html")
    )
    for attempt, total in ((1, 20), ("latest", 13.6)):
        term.do("pick", "a_1", "--lab", 2, "--attempt", attempt)
        assert term.outcome == total
    term.download(700, worth(5), late=True)
    assert term.outcome == ["time_unknown"]


def test_the_same_bytes_again_are_no_later_than_they_were(term):
    term.set(DUE, **POLICY)
    for day in (1, 4):
        term.collect(worth(20), day)
        assert term.outcome == 20


@pytest.mark.parametrize(
    ("due", "stamp", "total"),
    [
        ("2026-06-05 23:59Z", "2026-06-05 23:59:30.5 UTC", 20),
        ("2026-06-05 23:59Z", "2026-06-06 00:00:00 UTC", 17.8),
        ("2026-06-05 23:59Z", "2026-06-06 23:59:30 UTC", 17.8),
        ("2026-06-05 23:59:15Z", "2026-06-05 23:59:15.5 UTC", 20),
        ("2026-06-05 23:59:15Z", "2026-06-05 23:59:30 UTC", 17.8),
        ("2026-06-05 21:30Z", "2026-06-05 23:30:00 CEST", 20),
        ("2026-06-05 21:29Z", "2026-06-05 23:30:00 CEST", 17.8),
        ("2026-06-06 02:30Z", "2026-06-05 23:30:00 -03", 20),
        ("2026-06-06 02:29Z", "2026-06-05 23:30:00 -03", 17.8),
        ("2026-06-05 17:59Z", "2026-06-05 23:30:00 +0530", 17.8),
        ("2026-06-06 04:00Z", "2026-06-05 23:30:00 CDT", ["time_unknown"]),
        ("2026-06-06 04:00Z", "2026-06-05 23:30:00 XYZT", ["time_unknown"]),
    ],
)
def test_a_stamp_is_held_against_the_due_date_as_people_read_both(term, due, stamp, total):
    term.set({"due": due}, late=POLICY["late"])
    term.collect(worth(20), 1, stamp=stamp)
    assert term.outcome == total


@pytest.mark.parametrize(("zone", "total"), [("America/Chicago", 17.8), ("America/Havana", 20)])
def test_the_course_s_zone_says_what_an_abbreviation_means(term, zone, total):
    term.set({"due": "2026-06-06 04:00Z"}, **POLICY | {"time_zone": zone})
    term.collect(worth(20), 1, stamp="2026-06-05 23:30:00 CDT")
    assert term.outcome == total


@pytest.mark.parametrize("way", ["course.json", "gradebook"])
@pytest.mark.parametrize(("zone", "total"), [("America/Chicago", 20), (None, ["time_unknown"])])
def test_a_day_more_keeps_the_time_of_day_when_the_clocks_change(term, way, zone, total):
    with term.course.gradebook() as gradebook:
        gradebook.update_or_create_assignment(LAB.name, duedate="2026-10-31T23:59 -0500")
    lab = {"extensions": {"a": 1}} if way == "course.json" else {}
    term.set(lab, **POLICY | {"time_zone": zone})
    term.collect(worth(20), 1, stamp="2026-11-02 05:30:00 UTC")
    if way == "gradebook":
        with term.course.gradebook() as gradebook:
            gradebook.grant_extension(LAB.name, "a", days=1)
    term.export()
    assert term.outcome == total


def test_an_extension_needs_a_due_date(term):
    term.collect(worth(20), 1)
    term.set({"extensions": {"a": 1}})
    assert 'no "due"' in term.export(status=2).stderr
    term.set()
    term.export()
    with term.course.gradebook() as gradebook:
        assert gradebook.find_submission(LAB.name, "a").duedate is None
        gradebook.grant_extension(LAB.name, "a", days=1)
    assert 'no "due"' in term.export(status=2).stderr


def test_free_days_are_kept_where_they_would_save_nothing(tmp_path):
    late = {"percent_per_day": 10, "max_percent": 25, "free_days": 2}
    lab = DUE | {"overrides": {"excused": 20}}
    course = course_with(tmp_path, {"capped": 9, "excused": 3, "helped": 4}, lab, late=late)
    header, *students = table(course.root / "term.csv")
    assert [row[header.index("free_days_used")] for row in students] == ["0", "0", "2"]


def test_a_lab_that_is_all_extra_credit_can_be_late(tmp_path):
    lab = DUE | {"extra_credit": [*LAB.exercises, *LAB.questions]}
    assert column(course_with(tmp_path, {"a": 2}, lab), "total") == {"a": "17.8"}


def test_a_fraction_for_a_percentage_is_pointed_out(tmp_path):
    course = new_course(tmp_path / "course", late={"percent_per_day": 0.1})
    assert "costs only 0.1%" in export(course).stderr
