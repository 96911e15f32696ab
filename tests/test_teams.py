"""One piece of work gives a mark to each member of a team."""

import pytest

from tests.commands import refusal, run
from tests.courses import column, export, grade, new_course, page
from tests.downloads import collected, folders, table, unzipped, zipped
from tests.hard_submissions import FILE, LAB
from tests.stub_engine import mark_by_hand, worth

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("stubbed")]

ROSTER = """\
Name,Username,Canvas ID,Identifier,Team
Student A,a,101,Participant 1,Team 7
Student B,b,102,Participant 2,team 7
Student C,c,103,Participant 3,Team 8
Student D,d,104,Participant 4,Team 8
Student E,e,105,Participant 5,
"""
IN_TEAMS = {"teams": "team"}


@pytest.fixture
def course(tmp_path):
    course = new_course(tmp_path / "course", labs={"02": IN_TEAMS})
    (course.root / "roster.csv").write_text(ROSTER)
    return course


def totals(course):
    names = column(course, "name")
    return {names[student][-1]: total for student, total in column(course, "total").items()}


def upload(course, name):
    return course.root / "upload" / LAB.name / name


@pytest.mark.parametrize(
    ("system", "files"),
    [
        ("canvas", [f"team7_101_9001_{FILE}", f"team_8_104_9002_{FILE}"]),
        # The groups' numbers happen to be those of participants in other teams.
        ("moodle", [f"Team {n}_{i}_assignsubmission_file_/{FILE}" for n, i in ((7, 3), (8, 5))]),
        ("blackboard", [f"Lab_Team {n}_attempt_2026-01-01-10-00-00_{FILE}" for n in (7, 8)]),
        ("brightspace", [f"{n}-9 - Team {n} - X - Jan 1, 2026 203 PM/{FILE}" for n in (7, 8)]),
        ("canvas", [f"Team 7/{FILE}", f"d/{FILE}"]),
    ],
)
def test_a_group_download_marks_each_member(course, tmp_path, system, files):
    grade(zipped(tmp_path / "in.zip", dict(zip(files, map(worth, (20, 10)), strict=True))), course)
    assert totals(course) == {"A": "20", "B": "20", "C": "10", "D": "10"}
    rows = [row for row in table(upload(course, f"{system}.csv")) if {"20", "10"} & set(row)]
    assert len(rows) == len({tuple(row[:2]) for row in rows}) == 4


def test_one_member_s_total_can_be_set_and_only_they_see_it(course, tmp_path):
    files = {f"team7_101_9001_{FILE}": worth(20), f"studente_105_9003_{FILE}": worth(5)}
    grade(zipped(tmp_path / "in.zip", files), course)
    mark_by_hand(course, "team7_101", 2)
    export(course, labs={"02": IN_TEAMS | {"overrides": {"b": 13.25}}})
    assert totals(course) == {"A": "22", "B": "13.25", "E": "5"}
    assert "13.25 of 22" in page(course, "b") and "Team 7" in page(course, "b")
    assert "13.25" not in str(unzipped(upload(course, "canvas-feedback.zip")))
    explained = run("compile-grader", "explain", "b", "--course", course.root, "--lab", 2).stdout
    assert "13.25 of 22" in explained and "filed under team7_101" in explained


def test_the_latest_work_of_any_member_counts(course, tmp_path):
    collected(tmp_path / "in", "a", worth(20), 1)
    collected(tmp_path / "in", "b", worth(10), 2)
    grade(tmp_path / "in", course)
    assert totals(course) == {"A": "10", "B": "10"}
    assert set(column(course, "flags").values()) == {""}
    run("compile-grader", "pick", "a", "--course", course.root, "--lab", 2, "--attempt", 1)
    assert totals(course) == {"A": "20", "B": "20"}


def test_work_of_two_members_in_no_known_order_asks_for_a_look(course, tmp_path):
    grade(folders(tmp_path / "in", a=worth(5), b=worth(10), c=worth(None), d=worth(5)), course)
    assert totals(course) == {"A": "10", "B": "10", "C": "5", "D": "5"}
    assert column(course, "flags")["a"] == "team_has_several"


def test_work_that_differs_only_in_its_written_answer_asks_for_a_look(course, tmp_path):
    grade(folders(tmp_path / "in", a=worth(20, "One."), b=worth(20, "Another.")), course)
    assert "team_has_several" in column(course, "flags")["a"]
    explained = run("compile-grader", "explain", "a", "--course", course.root, "--lab", 2).stdout
    assert "From b: 20 autograded; does not count" in explained


@pytest.mark.parametrize(("answer", "total"), [("The same.", "22"), ("Another.", "20")])
def test_a_manual_mark_follows_its_answer_into_a_teammate_s_work(course, tmp_path, answer, total):
    grade(collected(tmp_path / "in", "a", worth(10, "The same."), 1), course)
    mark_by_hand(course, "a", 2)
    grade(collected(tmp_path / "in", "b", worth(20, answer), 2), course)
    assert totals(course) == {"A": total, "B": total}
    assert "no longer in" not in export(course).stderr
    with course.gradebook() as gradebook:
        assert gradebook.find_submission(LAB.name, "b").score == float(total)
    assert (
        "This notebook does not count" in course.notebook("autograded", LAB.name, "a").read_text()
    )


def test_a_member_who_is_in_no_upload_is_named(course, tmp_path):
    (course.root / "roster.csv").write_text("Name,Username,Team\nStudent A,a,7\nStudent B,b,7")
    files = {f"Student A_1_assignsubmission_file_/{FILE}": worth(20)}
    said = grade(zipped(tmp_path / "in.zip", files), course).stderr
    assert "b: The roster has no Moodle id for them" in said and said.count("no Moodle id") == 1


def test_a_member_s_extension_is_the_team_s(course, tmp_path):
    grade(collected(tmp_path / "in", "a", worth(20), 3), course)
    due, late = IN_TEAMS | {"due": "2026-01-02 00:00Z"}, {"percent_per_day": 50}
    export(course, late=late, labs={"02": due})
    assert totals(course) == {"A": "0", "B": "0"}
    for name in ("b", "Team 7"):
        export(course, late=late, labs={"02": due | {"extensions": {name: 2}}})
        assert totals(course) == {"A": "20", "B": "20"}


def test_without_the_setting_each_has_only_their_own_mark(course, tmp_path):
    grade(folders(tmp_path / "in", a=worth(20)), course)
    assert "which no lab uses" in export(course, labs={}).stderr
    assert totals(course) == {"A": "20"}
    assert not course.notebook("feedback", LAB.name, "b").parent.exists()


def test_a_roster_without_the_teams_does_not_replace_the_one_that_has_them(course, tmp_path):
    (other := tmp_path / "other.csv").write_text("Name,Teams\nStudent A,1")
    line = refusal("compile-grader", "export", "--course", course.root, "--roster", other)
    assert "which the roster lacks. Did you mean Teams?" in line
    assert (course.root / "roster.csv").read_text() == ROSTER


def test_canvas_s_export_of_groups_is_a_roster(tmp_path):
    course = new_course(tmp_path / "course", labs={"02": {"teams": "group_name"}})
    (roster := tmp_path / "groups.csv").write_text(
        "name,canvas_user_id,user_id,login_id,sections,group_name,canvas_group_id,group_id\n"
        "Student A,101,S1,a,Monday,Pair,55,\nStudent B,102,S2,b,Monday,Pair,55,\n"
    )
    files = {f"pair_102_9001_{FILE}": worth(20)}
    grade(zipped(tmp_path / "in.zip", files), course, "--roster", roster)
    assert [row[1::4] for row in table(upload(course, "canvas.csv"))[2:]] == [
        ["101", "20"],
        ["102", "20"],
    ]
    assert [row[2] for row in table(course.root / "term.csv")[1:]] == ["Monday", "Monday"]
