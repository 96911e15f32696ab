"""Due dates, extensions and the late policy, and their agreement with nbgrader's gradebook."""

from datetime import datetime, timedelta

import pytest

from course_utils.harness.catalogue import lab_named
from tests.commands import run
from tests.courses import column, export, grade, new_course, page, rows
from tests.downloads import collected, folders, table, zipped
from tests.hard_submissions import FILE, LAB
from tests.stub_engine import worth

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
    assert "2 days late. Late penalty: 4.4." in page(course, "two")
    with course.gradebook() as gradebook:
        work = gradebook.find_submission(LAB.name, "two")
        assert work.duedate == datetime(2026, 1, 2, 5)
        assert (work.total_seconds_late // 3600, work.notebooks[0].late_submission_penalty) == (
            28,
            4.4,
        )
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
    assert "replaces the gradebook's, 2027-01-01" in export(course).stderr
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


def test_a_download_with_no_time_gets_no_penalty_until_one_is_given(tmp_path):
    course = new_course(tmp_path / "course", **POLICY, labs={"02": DUE})
    files = {f"a_1_11_{FILE}": worth(20), f"b_LATE_2_12_{FILE}": worth(20)}
    said = grade(zipped(tmp_path / "in.zip", files), course).stderr
    assert "2 submission(s) came with no time" in said
    assert set(column(course, "total").values()) == {"20"}
    assert column(course, "flags") == {"a_1": "", "b_2": "time_unknown"}
    assert set(column(course, "days_late").values()) == {""}
    export(course, **POLICY, labs={"02": DUE | {"handed_in": {"2": "2026-01-03 12:00"}}})
    assert (column(course, "total")["b_2"], column(course, "flags")["b_2"]) == ("15.6", "")
    export(course, **POLICY, labs={"02": DUE})
    assert column(course, "total")["b_2"] == "20"


def test_a_time_that_is_entered_is_of_one_attempt(tmp_path):
    course = new_course(tmp_path / "course", **POLICY, labs={"02": DUE})
    for number, points in ((1, 10), (2, 20)):
        grade(folders(tmp_path / f"in{number}", a=worth(points)), course)
    export(course, **POLICY, labs={"02": DUE | {"handed_in": {"a": "2026-01-03 12:00"}}})
    pick = "compile-grader", "pick", "a", "--course", course.root, "--lab", 2, "--attempt"
    for attempt, total, days in ((1, "10", ""), ("latest", "15.6", "2")):
        run(*pick, attempt)
        assert (column(course, "total")["a"], column(course, "days_late")["a"]) == (total, days)
    said = grade(folders(tmp_path / "in3", a=worth(5)), course).stderr
    assert "handed_in was entered for an attempt that does not count" in said
    assert column(course, "days_late") == {"a": ""}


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


def test_a_time_with_no_zone_counts_only_once_the_zone_is_given(tmp_path):
    course = new_course(tmp_path / "course", **POLICY, labs={"02": DUE})
    files = {f"Lab 2_jdoe_attempt_2026-01-01-23-00-00_{FILE}": worth(20)}
    assert "Set lms_time_zone" in grade(zipped(tmp_path / "in.zip", files), course).stderr
    for zone, days in (("America/Los_Angeles", "1"), ("America/New_York", "0"), (None, "")):
        export(course, **POLICY, lms_time_zone=zone, labs={"02": DUE})
        assert column(course, "days_late") == {"jdoe": days}


def test_a_name_that_is_nobody_s_is_pointed_out(tmp_path):
    course = course_with(tmp_path, {"student_one": 3}, DUE | {"extensions": {"studnet_one": 2}})
    assert (
        "studnet_one under 02_silu_pass, who is no student so far. Did you mean student_one?"
        in (export(course).stderr)
    )
