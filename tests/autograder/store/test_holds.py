"""A mark is final, or it is held until the step that its hold names. The engine is a stub here."""

import errno
import io
import zipfile
from dataclasses import replace
from unittest.mock import patch

import nbformat
import pytest
from nbgrader.api import MissingEntry

from autograder.engine.grader import Grader
from course_utils.harness.catalogue import lab_named
from course_utils.notebook.notes import Note, NoteKind
from tests.support.commands import run
from tests.support.courses import column, page, rows, text_of
from tests.support.downloads import canvas_gradebook, table, unzipped
from tests.support.hard_submissions import FILE, LAB, QUESTION
from tests.support.messages import count_of, mentions
from tests.support.stub_engine import TRUNCATED, mark_by_hand, worth
from tests.support.terms import DUE, LATE, moodle, worksheet

pytestmark = pytest.mark.slow

CLASS = canvas_gradebook([("A, A", 1), ("B, B", 2), ("C, C", 3)])
THE_NEXT_DAY = "2026-01-03 09:00"


def assert_is_held(term, *kinds):
    assert term.outcome == list(kinds)
    assert list(term.course.root.glob("upload/*/*")) == []


@pytest.mark.parametrize("by_marking", [True, False])
def test_an_unmarked_answer_waits_until_it_is_marked_or_worth_nothing(term, by_marking):
    term.download(500, worth(20, "So."))
    assert_is_held(term, "unmarked")
    assert "not final" in page(term.course, "a_1")
    mark_by_hand(term.course, "a_1", 2) if by_marking else term.set({"points": {QUESTION: 0}})
    term.export()
    assert term.uploaded() == {"1": "22" if by_marking else "20"}


@pytest.mark.parametrize("score", [0, 2])
def test_a_mark_is_for_the_answer_that_was_read(term, score):
    term.download(500, worth(20, "So."))
    mark_by_hand(term.course, "a_1", 2)
    term.download(600, worth(10, "So."))
    assert term.uploaded() == {"1": "12"}
    assert "was 12, and is held" in term.download(700, worth(10, "No idea.")).stdout
    term.export()
    assert_is_held(term, "changed_after_marking")
    mark_by_hand(term.course, "a_1", score)  # with the same score, this is Resolve
    term.export()
    assert term.uploaded() == {"1": str(10 + score)}
    term.do("pick", "a_1", "--lab", 2, "--attempt", 1)
    assert term.uploaded() == {"1": "22"}


def test_a_tab_that_shows_an_earlier_answer_can_save_no_mark(term):
    term.download(500, worth(20, "So."))
    with term.course.gradebook() as gradebook:
        in_the_tab = gradebook.find_grade(QUESTION, LAB.name, LAB.name, "a_1").id
    term.download(600, worth(10, "So."))
    with term.course.gradebook() as gradebook:
        assert gradebook.find_grade_by_id(in_the_tab).name == QUESTION
    term.download(700, worth(10, "No idea."))
    with term.course.gradebook() as gradebook, pytest.raises(MissingEntry):
        gradebook.find_grade_by_id(in_the_tab)


def test_only_final_marks_have_a_row_and_feedback_and_the_rest_are_listed(term):
    files = {f"a_1_11_{FILE}": worth(20), f"b_2_12_{FILE}": TRUNCATED}
    term.grade(files, roster=CLASS)
    first, *rest = term.export().stdout.splitlines()
    assert mentions(first, "1 final", "1 held", "1 with no")
    assert [line.split()[1] for line in rest if line.startswith("  ")] == ["u3:", "b_2:"]
    assert term.uploaded() == {"1": "20"}
    assert list(unzipped(term.upload("canvas-feedback.zip"))) == ["a_1_11_feedback.ipynb"]
    assert column(term.course, "held") == {"a_1": "", "b_2": "not_graded"}
    before, _, attention = term.report.partition("Needs a person")
    assert first in before
    assert f"u3 C, C : {NoteKind.NOTHING_HANDED_IN.value[:-1]}" in attention
    assert count_of(NoteKind.NOT_JSON, attention)


def test_nbgraders_export_has_only_final_marks(term):
    term.folders(**{"=1+1": worth(20), "b": worth(20, "So.")})
    done = run("nbgrader", "export", "--to", "own.csv", cwd=term.course.root)
    assert list(rows(term.course, "own.csv")) == [("'=1+1", LAB.name)]
    assert "1 final, 1 held" in done.stdout + done.stderr


@pytest.mark.parametrize(("text", "cause"), [(TRUNCATED, "not whole JSON"), (None, "no exercise")])
def test_a_later_attempt_of_no_use_waits_for_a_person(term, text, cause):
    term.download(500, worth(20))
    term.download(600, text or worth(None))
    assert_is_held(term, "later_attempt")
    assert cause in term.report and cause in page(term.course, "a_1")
    term.do("accept", "a_1", "--lab", 2)
    assert term.uploaded() == {"1": "20"}
    assert list(unzipped(term.upload("canvas-feedback.zip"))) == ["a_1_600_feedback.ipynb"]
    term.download(700, TRUNCATED)
    assert_is_held(term, "later_attempt")


def test_an_untouched_notebook_earns_no_final_zero_after_a_damaged_one(term):
    term.download(500, TRUNCATED)
    term.download(600, worth(None))
    assert_is_held(term, "later_attempt")


def test_a_failure_of_the_grader_is_an_error_and_erases_nothing(term):
    term.download(500, worth(20))
    with patch.object(Grader, "_grade", side_effect=OSError(errno.ENOSPC, "No space left")):
        assert "No space left" in term.do("regrade", status=2).stderr
        assert term.uploaded() == {"1": "20"}
        term.download(600, worth(5), status=2)
    assert_is_held(term, "not_graded")
    term.do("regrade")
    assert term.uploaded() == {"1": "5"}


def test_tampering_waits_for_a_person_each_time(term):
    def tampered(grader, student, notebook, grade=Grader._grade):
        note = Note(NoteKind.TAMPERING, cell=3, reason="changes the judge")
        return replace(grade(grader, student, notebook), notes=[note])

    with patch.object(Grader, "_grade", tampered):
        term.download(500, worth(20))
        term.do("pick", "a_1", "--lab", 2, "--attempt", "latest")
        assert_is_held(term, "tampering")
        assert "judge" in term.report and "judge" not in page(term.course, "a_1")
        term.do("accept", "a_1", "--lab", 2)
        assert term.uploaded() == {"1": "20"}
        term.download(600, worth(10))
    assert_is_held(term, "tampering")


def test_accept_waives_only_what_is_a_matter_of_judgement(term):
    term.download(500, worth(20, "So."))
    for args, cause in [
        (["a_1"], "Mark it in formgrader"),
        (["--kind", "unmarked"], "unmarked cannot be accepted"),
        ([], "Name the students"),
    ]:
        assert cause in term.do("accept", *args, "--lab", 2, status=2).stderr


def test_work_that_canvas_calls_late_waits_for_its_time(term):
    term.set(DUE, **LATE)
    term.grade({f"a_1_11_{FILE}": worth(20), f"b_LATE_2_12_{FILE}": worth(20)})
    assert (term.uploaded(), term.outcomes()["b_2"]) == ({"1": "20"}, ["time_unknown"])
    term.set(DUE | {"handed_in": {"2": THE_NEXT_DAY}}, **LATE)
    term.export()
    assert term.uploaded() == {"1": "20", "2": "17.8"}
    for lab, policy, expected in ((DUE, LATE, None), ({}, LATE, None), (DUE, {}, "20")):
        term.set(lab, **policy | {"time_zone": "UTC"})
        term.export()
        assert term.uploaded().get("2") == expected


def test_an_lms_s_times_wait_for_their_zone(term):
    term.set(DUE, **LATE)
    said = term.grade({f"Lab 2_jdoe_attempt_2026-01-02-09-00-00_{FILE}": worth(20)}).stdout
    assert_is_held(term, "time_unknown")
    assert "lms_time_zone" in said
    for zone, mark in (("America/Los_Angeles", "17.8"), ("Europe/Paris", "20")):
        term.set(DUE, **LATE, lms_time_zone=zone)
        term.export()
        assert term.uploaded(system="blackboard") == {"jdoe": mark}


@pytest.mark.parametrize("again", ["emailed", "late", "not called late"])
def test_handing_late_work_in_again_does_not_shed_its_penalty(term, again):
    term.set(DUE | {"handed_in": {"1": THE_NEXT_DAY}}, **LATE)
    term.download(500, worth(20), late=True)
    assert term.uploaded() == {"1": "17.8"}
    term.download(550, worth(20), late=True)
    assert term.uploaded() == {"1": "17.8"}
    edited = worth("20 # one more comment")
    term.email(edited) if again == "emailed" else term.download(600, edited, late=again == "late")
    assert "time_unknown" in term.outcome and term.uploaded() == {}


def test_an_email_can_be_given_its_time(term):
    term.set(DUE, **LATE)
    term.export(roster=CLASS)
    term.email(worth(20), "u1")
    assert_is_held(term, "time_unknown")
    term.email(worth(20), "u1", "--handed-in", THE_NEXT_DAY)
    assert term.uploaded() == {"1": "17.8"}
    assert "not a date" in term.email(worth(5), "u1", "--handed-in", "Friday", status=2).stderr


def test_a_time_that_a_hold_asked_for_is_not_that_of_work_which_comes_with_it(term):
    term.set(DUE, **LATE)
    term.download(500, worth(20), late=True)
    term.set(DUE | {"handed_in": {"1": THE_NEXT_DAY}}, **LATE)
    term.download(600, worth(10), late=True)
    assert_is_held(term, "time_unknown")
    term.do("pick", "a_1", "--lab", 2, "--attempt", 1)
    assert term.outcome == 17.8


def test_a_time_stays_with_its_attempt_until_its_name_is_taken_out(term):
    def give(**times):
        term.set(DUE | {"handed_in": times}, **LATE, counts="best")
        return term.export().stdout

    term.collect(worth(16), 1, "u1")
    term.download(500, worth(20), late=True, roster=CLASS)
    assert "attempt 2 came" in give()
    give(u1="2026-01-09 09:00")  # a slip, by which the first attempt counts
    assert term.outcome == 16
    for times in ({"u1": THE_NEXT_DAY}, {"1": THE_NEXT_DAY}):
        give(**times)
        assert term.outcome == 17.8
    term.download(600, worth(19), late=True)
    assert "attempt 3 came" in give(**{"1": THE_NEXT_DAY})
    give(**{"1": "2026-01-09 09:00"})
    assert term.outcome == 17.8
    assert "attempt 2 came" in give()


def test_work_that_canvas_calls_late_only_in_a_later_download_waits_for_its_time(term):
    term.set(DUE, **LATE)
    for late in (False, True, False):
        term.download(500, worth(20), late=late)
    assert_is_held(term, "time_unknown")
    term.set(DUE | {"handed_in": {"1": THE_NEXT_DAY}}, **LATE)
    term.export()
    assert term.outcome == 17.8


def test_a_stamp_that_is_no_time_is_not_known(term):
    term.set(DUE, **LATE)
    term.collect(worth(20), 1, stamp="2026-01-01 09:00:00 +25")
    assert_is_held(term, "time_unknown")


def test_a_whole_class_with_no_times_is_released_in_one_step(term):
    term.set(DUE, **LATE)
    term.folders(u1=worth(20), u2=worth(10), u3=worth(10, "So."), roster=CLASS)
    term.do("accept", "--lab", 2, "--kind", "time_unknown")
    assert term.outcomes() == {"u1": 20, "u2": 10, "u3": ["unmarked"]}


@pytest.mark.parametrize("together", [True, False])
def test_moodles_worksheet_gives_the_times(term, together):
    term.set(DUE, **LATE, lms_time_zone="Europe/Paris")
    sheet = worksheet(
        (1, "Ann Lee", "ann", "Friday, 2 January 2026, 1:00 PM"),
        (2, "Bo Ek", "bo", "Friday, 2 January 2026, 1:01 PM"),
        (3, "Cy Ho", "cy", "02/01/2026 13:00"),
    )
    files = moodle(Ann_Lee_1=worth(20), Bo_Ek_2=worth(20), Cy_Ho_3=worth(20))
    done = term.grade(files, roster=sheet if together else None)
    assert (
        "'02/01/2026 13:00' cannot be read"
        in (done if together else term.export(roster=sheet)).stderr
    )
    assert term.uploaded(system="moodle") == {"1": "20", "2": "17.8"}
    term.grade(moodle(Ann_Lee_1=worth(10)), roster=sheet)  # which is older than this file
    assert "time_unknown" in term.outcomes()["Ann Lee_1"]


def test_the_worksheet_tells_when_a_student_goes_back_to_an_earlier_file(term):
    term.set(DUE, **LATE, lms_time_zone="UTC")
    for points, day, mark in ((20, 1, "20"), (10, 3, "7.8"), (20, 5, "20")):
        sheet = worksheet((1, "Ann Lee", "ann", f"{day} January 2026, 9:00 AM"))
        term.grade(moodle(Ann_Lee_1=worth(points)), roster=sheet)
        assert term.uploaded(system="moodle") == {"1": mark}


def test_a_newer_worksheet_tells_of_work_that_the_course_lacks(term):
    def sheet(day, of_bo=""):
        return worksheet(
            (1, "Ann Lee", "ann", f"{day} January 2026, 9:00 AM"), (2, "Bo", "bo", of_bo)
        )

    term.set(DUE | {"zero_for_no_work": True}, **LATE, lms_time_zone="UTC")
    term.grade(moodle(Ann_Lee_1=worth(20)), roster=sheet(1))
    term.email(worth(20), "ann@example.org", "--handed-in", "2026-01-09 09:00")
    assert list(term.outcomes().values()) == [20, 0]
    term.export(roster=(newer := sheet(3, "1 January 2026, 9:00 AM")))
    assert list(term.outcomes().values()) == [["later_attempt"], ["not_graded"]]
    term.grade(moodle(Ann_Lee_1=worth(10), Bo_2=worth(5)), roster=newer)
    assert term.uploaded(system="moodle") == {"1": "7.8", "2": "5"}


@pytest.mark.parametrize("by_worksheet", [True, False])
def test_one_time_does_for_a_team_whose_members_each_have_a_folder(term, by_worksheet):
    time = "3 January 2026, 9:00 AM" if by_worksheet else ""
    header, *rows = worksheet((1, "Ann Lee", "ann", time), (2, "Bo Ek", "bo", time)).splitlines()
    sheet = "\n".join([f"{header},Group", *(f"{row},Red" for row in rows)])
    lab = DUE | {"teams": "Group", "handed_in": {} if by_worksheet else {"Red": THE_NEXT_DAY}}
    term.set(lab, **LATE, lms_time_zone="UTC")
    term.grade(moodle(Ann_Lee_1=worth(20), Bo_Ek_2=worth(20)), roster=sheet)
    assert term.uploaded(system="moodle") == {"1": "17.8", "2": "17.8"}


@pytest.mark.parametrize(("most", "outcome"), [("15.00", ["over_lms_maximum"]), ("25,00", 20)])
def test_moodles_worksheet_says_how_much_the_assignment_takes(term, most, outcome):
    term.set({"extra_credit": ["remove_dead_code"]})
    sheet = f'Identifier,Full name,Maximum Grade\nParticipant 1,Ann Lee,"{most}"'
    term.grade(moodle(Ann_Lee_1=worth(20)), roster=sheet)
    assert term.outcome == outcome


@pytest.mark.parametrize("slip", [20, -1])
def test_a_mark_that_is_out_of_range_waits(term, slip):
    term.download(500, worth(20, "So."))
    mark_by_hand(term.course, "a_1", slip)
    term.export()
    assert_is_held(term, "out_of_range")
    for lab, outcome in (({}, ["out_of_range"]), ({"cap": 150}, 150)):
        term.set(lab | {"overrides": {"1": 150}})
        term.export()
        assert term.outcome == outcome


def test_nobody_gets_zero_while_their_extension_runs(term):
    term.set(DUE | {"zero_for_no_work": True, "extensions": {"u2": "2999-01-01 12:00"}}, **LATE)
    term.download(500, worth(20), roster=CLASS)
    assert term.uploaded() == {"1": "20", "3": "0"}


def test_one_attempt_can_be_withdrawn(term):
    term.download(500, worth(20))
    term.email(worth(5))
    assert "one --lab" in term.do("forget", "a_1", "--attempt", 2, status=2).stderr
    term.do("forget", "a_1", "--lab", 2, "--attempt", 2)
    assert term.uploaded() == {"1": "20"}


@pytest.mark.parametrize("text", [worth(20), TRUNCATED], ids=["graded", "damaged"])
def test_free_days_wait_for_an_earlier_lab_s_time(term, text):
    later, late = lab_named("03"), {"percent_per_day": 10, "free_days": 1}
    term.set(**LATE | {"late": late}, labs={"02": DUE, "03": {"due": "2026-01-04 12:00"}})
    term.email(text, "a")
    term.collect(worth(20, lab=later), 5, lab=later)
    assert term.outcomes(later) == {"a": ["free_days_unknown"]}
    term.email(worth(20), "a", "--handed-in", THE_NEXT_DAY)
    assert (term.outcome, term.outcomes(later)) == (20, {"a": 17.8})


@pytest.mark.parametrize("system", ["moodle", "brightspace"])
def test_extra_credit_waits_until_it_is_known_what_the_lms_takes(term, system):
    term.set(lab := {"extra_credit": ["remove_dead_code"]})
    if system == "moodle":
        term.grade(moodle(Ann_Lee_1=worth(20)))
    else:
        term.folders(ann=worth(20), roster="Username,End-of-Line Indicator\n#ann,#")
    assert_is_held(term, "over_lms_maximum")
    for cap, mark in ((18, "18"), (25, "20")):
        term.set(lab | {"cap": cap})
        term.export()
        assert list(term.uploaded(system=system).values()) == [mark]


def test_moodle_is_given_a_zero_that_it_does_not_take_for_no_mark(term):
    term.grade(moodle(Ann_Lee_1=worth(None)))
    written = float(term.uploaded(system="moodle")["1"])
    assert written and round(written, 5) == term.outcome == 0


def test_an_override_needs_no_usable_file_and_is_asked_about_when_one_comes(term):
    term.set({"overrides": {"u1": 15, "u2": 12}})
    term.download(500, TRUNCATED, roster=CLASS)
    assert term.uploaded() == {"1": "15", "2": "12"}
    term.email(worth(20), "u2")
    assert term.outcomes() == {"a_1": 15, "u2": ["after_override"]}
    term.do("accept", "u2", "--lab", 2)
    assert term.uploaded() == {"1": "15", "2": "12"}


def test_no_work_can_earn_zero_or_be_excused(term):
    term.set({"zero_for_no_work": True, "excused": ["u3"]})
    assert term.export(roster=CLASS).stdout.startswith("1 final")  # nobody is given 0 ahead of time
    term.download(500, worth(20))
    assert term.uploaded() == {"1": "20", "2": "0", "3": "EX"}
    header, *students = table(term.course.root / "term.csv")
    assert [row[header.index("max_total")] for row in students] == ["22", "22", "0"]
    term.email(worth(10), "a slip")
    assert term.outcomes() == {
        "a slip": ["no_lms_id"],
        "a_1": 20,
        "u2": ["unconfirmed"],
        "u3": None,
    }
    term.do("link", "a slip", "u2")
    assert term.uploaded() == {"1": "20", "2": "10", "3": "EX"}


def test_an_excuse_that_a_table_cannot_hold_leaves_no_empty_cell(term):
    term.set({"excused": ["2"]})
    said = term.grade(moodle(Ann_Lee_1=worth(20), Bo_Ek_2=worth(5))).stderr
    assert term.uploaded(system="moodle") == {"1": "20"} and mentions(said, "excuse", "Bo Ek_2")


def test_the_best_attempt_after_its_penalty_can_count(term):
    term.set(DUE, **LATE, counts="best")
    for points, day, total in ((15, 1, 15), (10, 2, 15), (18, 4, 15), (20, 3, 17.8)):
        term.collect(worth(points), day)
        assert term.outcome == total
    term.collect(worth(20, "So."), 4, stamp="2026-01-04 10:00:00 UTC")
    assert term.outcome == 17.8  # full marks for the answer would make it 17.6
    term.collect(worth(19, "So."), 3, stamp="2026-01-03 10:00:00 UTC")
    assert term.outcome == ["unmarked"]
    mark_by_hand(term.course, "a", 0.5)
    term.export()
    assert term.outcome == 17.8


@pytest.mark.parametrize(
    ("name", "opens"),
    [
        ("work.zip", lambda data: zipfile.ZipFile(io.BytesIO(data)).read("feedback.html").decode()),
        ("work.py", lambda data: compile(data, "", "exec") and data.decode()),
        (
            "work.ipynb-1.json",
            lambda data: nbformat.reads(data, 4).cells[0].outputs[0].data["text/html"],
        ),
    ],
)
def test_canvas_s_feedback_is_of_the_kind_whose_name_it_gets(term, name, opens):
    content = {"work.py": "match_silu = 20"}.get(name, worth(20))
    if name == "work.zip":
        with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
            archive.writestr("work.ipynb-1.json", content)
        content = packed.getvalue()
    term.set({"points": {QUESTION: 0}})
    term.grade({f"a_1_11_{name}": content, "a_1_12_notes.pdf": "%PDF"})
    with zipfile.ZipFile(term.upload("canvas-feedback.zip")) as archive:
        (returned,) = archive.namelist()
        assert returned.startswith("a_1_11_") and "20 of 20" in opens(archive.read(returned))


def test_each_page_explains_the_mark(term):
    lab = DUE | {"extensions": {"a": 1}}
    term.set(lab, **LATE)
    term.collect(worth(20, "So."), 2)
    term.collect(worth(10, "So."), 5)
    mark_by_hand(term.course, "a", 1.5, "Say **why**.\n<b>Then</b> how.")
    with term.course.gradebook() as gradebook:
        grade = gradebook.find_grade("check_match_silu", LAB.name, LAB.name, "a")
        grade.manual_score, grade.extra_credit = 3, 0.5
        gradebook.db.commit()
    term.set(lab | {"overrides": {"a": 0}}, **LATE)
    term.export()
    paths = [
        term.course.root / each
        for each in (f"feedback/a/{LAB.name}/{LAB.name}.html", "report/a/index.html")
    ]
    for text in (
        *map(text_of, paths),
        term.do("explain", "a", "--lab", 2).stdout.replace(": ", " "),
    ):
        text = text.replace(": ", " ")
        for fact in (
            "Due 2026-01-02 12:00 UTC",
            "Extension 1 day, until 2026-01-03 12:00 UTC",
            "Handed in 2026-01-05 09:00 UTC",
            "8.6 (13 less 4.4 for lateness)",
            "marked by a person 3, in place of 2; extra credit 0.5",
            "The work earned 13",
            "Total set by the instructor 0",
        ):
            assert fact in text
    assert "Say <strong>why</strong>.<br>\n&lt;b&gt;Then" in page(term.course, "a")
    assert "0 set by hand" in term.report
    assert all("made at 20" in text_of(path) for path in term.course.root.rglob("*.html"))
