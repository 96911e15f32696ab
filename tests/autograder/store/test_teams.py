"""One piece of work gives a mark to each member of a team."""

import pytest

from course_utils.notebook.notes import NoteKind
from tests.support.commands import refusal, run
from tests.support.courses import column, export, grade, new_course, page
from tests.support.downloads import collected, folders, table, unzipped, zipped
from tests.support.hard_submissions import FILE, LAB, QUESTION
from tests.support.messages import count_of, mentions
from tests.support.stub_engine import mark_by_hand, worth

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
    assert column(course, "held") == {
        "a": "team_has_several",
        "b": "team_has_several",
        "c": "",
        "d": "",
    }
    assert column(course, "flags")["a"] == "team_has_several" and totals(course)["C"] == "5"


def test_work_that_differs_only_in_its_written_answer_asks_for_a_look(course, tmp_path):
    grade(folders(tmp_path / "in", a=worth(20, "One."), b=worth(20, "Another.")), course)
    assert "team_has_several" in column(course, "flags")["a"]
    explained = run("compile-grader", "explain", "a", "--course", course.root, "--lab", 2).stdout
    assert "does not count" in explained and "filed under a" in explained


@pytest.mark.parametrize(("answer", "total"), [("The same.", "22"), ("Another.", "20")])
def test_a_manual_mark_follows_its_answer_into_a_teammate_s_work(course, tmp_path, answer, total):
    grade(collected(tmp_path / "in", "a", worth(10, "The same."), 1), course)
    mark_by_hand(course, "a", 2)
    grade(collected(tmp_path / "in", "b", worth(20, answer), 2), course)
    assert totals(course) == {"A": total, "B": total}
    with course.gradebook() as gradebook:
        grade_of_b = gradebook.find_grade(QUESTION, LAB.name, LAB.name, "b")
        assert (grade_of_b.score, grade_of_b.needs_manual_grade) == (2, total == "20")
    assert count_of(NoteKind.PASSED_OVER, course.notebook("autograded", LAB.name, "a").read_text())


def test_a_member_who_is_in_no_upload_is_named(course, tmp_path):
    (course.root / "roster.csv").write_text("Name,Username,Team\nStudent A,a,7\nStudent B,b,7")
    grade(zipped(tmp_path / "in.zip", {f"7_1_assignsubmission_file_/{FILE}": worth(20)}), course)
    assert column(course, "held") == {"a": "no_lms_id", "b": "no_lms_id"}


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
    assert "no lab" in export(course, labs={}).stderr
    assert totals(course) == {"A": "20"}
    assert not course.notebook("feedback", LAB.name, "b").parent.exists()


def test_a_roster_without_the_teams_is_refused_until_the_lab_has_some(course, tmp_path):
    (other := tmp_path / "other.csv").write_text("Name,Teams\nStudent A,1")
    line = refusal("compile-grader", "export", "--course", course.root, "--roster", other)
    assert mentions(line, "roster", "mean Teams")
    assert (course.root / "roster.csv").read_text() == ROSTER
    grade(folders(tmp_path / "in", a=worth(20)), course)
    export(course, "--roster", other)
    assert totals(course) == {"A": "20", "B": "20"}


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


def roster_of(**teams):
    """Each keyword is a student, whose Canvas id is their place in the alphabet."""
    rows = [
        f"{who},{ord(who) - 96},{team}" for who, own in teams.items() for team in own.split("+")
    ]
    return "\n".join(["Username,Canvas ID,Team", *rows])


def test_a_later_roster_moves_nobody_unless_it_is_given_for_that_lab(term):
    term.set(IN_TEAMS)
    term.folders(a=worth(20), c=worth(4), roster=roster_of(a="X", b="X", c="Y", d="Z"))
    later = roster_of(a="X", b="Y", c="Y", d="X", e="Y")
    assert "keeps the teams" in term.export(roster=later).stderr
    term.folders(a=worth(20), c=worth(4), roster=later)
    assert term.uploaded() == {"1": "20", "2": "20", "3": "4"}
    assert "match_silu = 4" not in page(term.course, "b")
    term.export("--lab", 2, roster=later)
    assert term.uploaded() == {"1": "20", "2": "4", "3": "4", "4": "20", "5": "4"}


def test_work_that_comes_after_its_team_has_changed_waits_for_a_person(term):
    term.set(IN_TEAMS)
    term.folders(a=worth(20), roster=roster_of(a="X", b="Y", c="Y", d="Z", e="W"))
    term.folders(b=worth(10), e=worth(5), roster=roster_of(a="X", b="Y", c="Z", d="Y", e="W"))
    assert term.outcomes() == {"a": 20, "b": ["team_changed"], "c": ["team_changed"], "e": 5}
    term.do("accept", "b", "--lab", 2)
    assert term.uploaded() == {"1": "20", "2": "10", "3": "10", "5": "5"}


def test_a_student_in_two_teams_is_held_and_sees_neither_s_work(term):
    term.set(IN_TEAMS)
    term.folders(a=worth(20), c=worth(4), roster=roster_of(a="X", b="X+Y", c="Y"))
    assert term.outcomes() == {"a": 20, "b": ["team_unknown"], "c": 4}
    assert "match_silu =" not in page(term.course, "b")
    term.folders(b=worth(10))
    assert term.uploaded() == {}


@pytest.mark.parametrize("names", [("G1_11", "G11_1"), ("1-11", "11-1"), ("C", "C#")])
def test_teams_whose_names_differ_are_two(term, names):
    term.set(IN_TEAMS)
    roster = roster_of(a=names[0], b=names[0], c=names[1], d=names[1])
    term.folders(a=worth(20), **{names[1]: worth(4)}, roster=roster)
    assert term.uploaded() == {"1": "20", "2": "20", "3": "4", "4": "4"}


def test_work_for_a_team_lab_by_nobody_on_its_roster_is_held(term):
    term.set(IN_TEAMS)
    term.grade({f"Team Red_3_assignsubmission_file_/{FILE}": worth(20)})
    assert (term.outcome, term.uploaded(system="moodle")) == (["team_unknown"], {})
