"""Who is who, and what was decided, does not depend on today's roster or gradebook."""

from datetime import timedelta

import pytest
from nbgrader.apps.api import NbGraderAPI

from course_utils.harness.catalogue import lab_named
from tests.courses import entries, page, text_of
from tests.downloads import canvas_gradebook, table
from tests.hard_submissions import FILE, LAB, QUESTION
from tests.stub_engine import mark_by_hand, worth
from tests.terms import DUE, LATE, moodle, worksheet

pytestmark = pytest.mark.slow

NEXT = lab_named("03")
ONE_FREE_DAY = LATE | {"late": {"percent_per_day": 10, "free_days": 1}, "lms_time_zone": "UTC"}


def brightspace_roster(*logins):
    rows = [f"#{login},Doe,Jane,#" for login in logins]
    return "\n".join(["Username,Last Name,First Name,End-of-Line Indicator", *rows])


def students_of_the_term(term):
    return [row[0] for row in table(term.course.root / "term.csv")[1:]]


def test_a_name_joins_nothing_until_a_person_confirms_it(term):
    files = {f"41-7 - Jane Doe - Oct 1, 2026 103 PM/{FILE}": worth(20)}
    term.grade(files, roster=brightspace_roster("jdoe"))
    assert (term.outcome, term.uploaded(system="brightspace")) == (["unconfirmed"], {})
    assert "Clear: Jane Doe_41, Jane Doe (jdoe)" in term.do("link").stdout
    term.do("link", "--suggested")
    assert term.uploaded(system="brightspace") == {"jdoe": "20"}
    term.export(roster=brightspace_roster("jdoe2"))
    term.do("link", "--suggested")
    assert term.uploaded(system="brightspace") == {"jdoe": "20"}


def test_between_namesakes_a_person_chooses_and_can_think_again(term):
    files = {f"41-7 - Jane Doe - Oct 1, 2026 103 PM/{FILE}": worth(20)}
    term.grade(files, roster=brightspace_roster("jd1", "jd2"))
    term.do("link", "--suggested")
    assert term.outcome == ["unconfirmed"]
    term.do("link", "41", "jd1")
    assert term.uploaded(system="brightspace") == {"jd1": "20"}
    term.do("link", "41", "jd1", "--apart")
    assert term.uploaded(system="brightspace") == {}
    term.do("link", "--suggested")
    assert term.uploaded(system="brightspace") == {"jd2": "20"}
    for args, cause in [
        (["jd1", "jd2"], "cannot be one person"),
        (["41", "nobody"], "knows nobody as 'nobody'"),
        (["41"], "Give two ids"),
    ]:
        assert cause in term.do("link", *args, status=2).stderr


@pytest.mark.parametrize("name", ["Bo_Ek", "Ann_Lee", "Participant"])
def test_one_number_in_two_of_moodles_assignments_is_two_people(term, name):
    first = "Participant" if name == "Participant" else "Ann_Lee"
    term.set(**ONE_FREE_DAY, labs={"02": DUE, "03": DUE})
    time = "3 January 2026, 9:00 AM"
    for lab, who, login in ((LAB, first, "one"), (NEXT, name, "other")):
        sheet = worksheet((101, who.replace("_", " "), login, time))
        term.grade(moodle(lab, **{f"{who}_101": worth(20, lab=lab)}), roster=sheet)
    assert [term.uploaded(lab, "moodle") for lab in (LAB, NEXT)] == [{"101": "20"}] * 2
    assert len(set(students_of_the_term(term))) == 2


@pytest.mark.parametrize(("options", "second"), [([], "17.8"), (["--apart"], "20")])
def test_free_days_wait_until_it_is_known_whether_namesakes_are_one(term, options, second):
    labs = {
        lab: DUE | {"handed_in": {n: "2026-01-03 09:00"}} for lab, n in (("02", "1"), ("03", "7"))
    }
    term.set(**ONE_FREE_DAY, labs=labs)
    term.grade(moodle(Ann_Lee_1=worth(20)))
    term.grade(moodle(NEXT, Ann_Lee_7=worth(20, lab=NEXT)))
    assert term.outcomes(NEXT) == {"Ann Lee_7": ["unconfirmed"]}
    term.do("link", "Ann Lee_1", "Ann Lee_7", *options)
    assert [term.uploaded(lab, "moodle") for lab in (LAB, NEXT)] == [{"1": "20"}, {"7": second}]


def test_a_worksheets_numbers_serve_only_its_own_lab(term):
    sheet = worksheet((1, "Ann Lee", "ann"), (2, "Bo Ek", "bo"))
    term.grade(moodle(Ann_Lee_1=worth(20), Bo_Ek_2=worth(10)), roster=sheet)
    term.grade(moodle(NEXT, Bo_Ek_1=worth(5, lab=NEXT)), roster=sheet)
    term.email(worth(15, lab=NEXT), "ann@example.org")
    assert term.uploaded(NEXT, "moodle") == {"1": "5"}
    assert term.outcomes(NEXT)["Ann Lee_1"] == ["no_lms_id"]
    term.export(roster=worksheet((2, "Ann Lee", "ann"), (1, "Bo Ek", "bo")))
    assert term.uploaded(NEXT, "moodle") == {"1": "5", "2": "15"}
    assert term.uploaded(LAB, "moodle") == {"1": "20", "2": "10"}
    assert students_of_the_term(term) == ["Ann Lee_1", "Bo Ek_2"]


def test_a_worksheet_for_plain_folders_is_given_with_its_lab(term):
    term.folders(**{"ann@example.org": worth(20)})
    sheet = worksheet((4, "Ann Lee", "ann"))
    assert "--lab" in term.export(roster=sheet).stderr and term.outcome == ["no_lms_id"]
    term.export("--lab", 2, roster=sheet)
    assert term.uploaded(system="moodle") == {"4": "20"}


def test_a_canvas_id_and_a_folder_that_the_roster_joins_are_one_row(term):
    term.folders(u1=worth(20))
    term.download(500, worth(20, ""))
    term.export(roster=canvas_gradebook([("Doe, J", 1)]))
    assert (term.uploaded(), list(entries(term.course))) == ({"1": "20"}, [("u1", LAB.name)])
    term.export(roster=canvas_gradebook([("Other, An", 2)]))
    assert term.uploaded() == {"1": "20"} and len(entries(term.course)) == 1


def test_a_later_roster_corrects_an_earlier_one(term):
    term.folders(a=worth(20), b=worth(5), roster="Username,Canvas ID\na,2\nb,1")
    term.export(roster="Username,Canvas ID\na,1\nb,2")
    assert term.uploaded() == {"1": "20", "2": "5"}


def test_an_id_that_two_rows_share_is_neither_s(term):
    roster = "Name,Username,Student ID,Canvas ID\nAnn Lee,a,none,1\nBo Ek,b,none,2"
    term.folders(a=worth(20), b=worth(5), none=worth(10), roster=roster)
    assert (term.uploaded(), term.outcomes()["none"]) == ({"1": "20", "2": "5"}, ["no_lms_id"])


def test_a_setting_is_for_one_student(term):
    term.set({"overrides": {"jsmith": 15}})
    roster = "Username,Email,Canvas ID\njsmith,john@example.org,1\nother,jsmith@elsewhere,2"
    term.folders(jsmith=worth(20), other=worth(10), roster=roster)
    assert term.uploaded() == {"1": "15", "2": "10"}
    term.set({"overrides": {"jsmith": 15, "1": 12}})
    assert "jsmith and 1 are the same" in term.export(status=2).stderr
    term.set({"overrides": {"2": 15}})
    said = term.export(roster="Username,Student ID,Canvas ID\njsmith,2,1\nother,7,2", status=2)
    assert "2 could be jsmith or other" in said.stderr


def test_a_misspelt_name_holds_the_mark_that_it_may_be_meant_for(term):
    term.set({"overrides": {"studnet_one": 2}})
    said = term.folders(student_one=worth(20), another=worth(20)).stderr
    assert "Did you mean student_one?" in said
    assert term.outcomes() == {"another": 20, "student_one": ["name_in_settings"]}


@pytest.fixture
def gradebook(term):
    term.download(500, worth(20, "So."))
    return term.course.root / "gradebook.db"


@pytest.mark.parametrize("copied", ["unmarked", "marked", "exported"])
def test_an_older_gradebook_erases_no_newer_mark_or_comment(term, gradebook, copied):
    copies = {"unmarked": gradebook.read_bytes()}
    mark_by_hand(term.course, "a_1", 1, "Why?")
    copies["marked"] = gradebook.read_bytes()
    term.export()
    copies["exported"] = gradebook.read_bytes()
    mark_by_hand(term.course, "a_1", 2, "I see.")
    term.export()
    gradebook.write_bytes(copies[copied])
    assert "older copy" in term.export().stderr
    assert term.uploaded() == {"1": "22"} and "Why?" not in page(term.course, "a_1")
    with term.course.gradebook() as opened:
        place = QUESTION, LAB.name, LAB.name, "a_1"
        assert opened.find_grade(*place).manual_score == 2
        assert opened.find_comment(*place).manual_comment == "I see."
    assert term.export().stderr == ""


def test_a_mark_given_in_an_older_gradebook_against_a_newer_one_is_held(term, gradebook):
    copy = gradebook.read_bytes()
    mark_by_hand(term.course, "a_1", 2, "One.")
    term.export()
    gradebook.write_bytes(copy)
    mark_by_hand(term.course, "a_1", 1, "Two.")
    term.export()
    assert term.outcome == ["changed_after_marking"]
    assert "One. Two." in text_of(
        term.course.notebook("feedback", LAB.name, "a_1").with_suffix(".html")
    )
    mark_by_hand(term.course, "a_1", 1)
    term.export()
    assert term.outcome == 21


def test_a_mark_that_a_person_clears_is_taken_back(term, gradebook):
    for score, outcome in ((2, 22), (None, ["unmarked"])):
        mark_by_hand(term.course, "a_1", score)
        term.export()
        assert term.outcome == outcome


@pytest.mark.parametrize("way", ["course.json", "gradebook"])
@pytest.mark.parametrize("loss", ["lost", "older"])
def test_an_extension_that_is_revoked_stays_so_whatever_becomes_of_the_gradebook(term, way, loss):
    def extend(days):
        if way == "course.json":
            return term.set(DUE | {"extensions": {"a": days} if days else {}}, **LATE)
        with term.course.gradebook() as opened:
            opened.grant_extension(LAB.name, "a", days=days)

    term.set(DUE, **LATE)
    term.collect(worth(20), 3)
    extend(1)
    term.export()
    copy = (path := term.course.root / "gradebook.db").read_bytes()
    path.unlink()
    if way == "gradebook":
        term.export()
        assert term.outcome == 20
    extend(0)
    term.export()
    path.unlink() if loss == "lost" else path.write_bytes(copy)
    term.export()
    assert term.outcome == 17.8
    with term.course.gradebook() as opened:
        assert opened.find_submission(LAB.name, "a").extension is None


@pytest.mark.parametrize("older", [True, False])
def test_a_journal_that_is_lost_or_older_stops_the_export(term, gradebook, older):
    copy = (path := term.course.root / "journal.jsonl").read_bytes()
    mark_by_hand(term.course, "a_1", 2)
    term.export()
    path.write_bytes(copy) if older else path.unlink()
    assert "journal.jsonl is" in term.export(status=2).stderr
    assert term.uploaded() == {"1": "22"}


def test_the_log_has_each_decision_and_change_of_mark_in_order(term):
    term.set(DUE, **LATE)
    term.collect(worth(20, "So."), 3)
    term.collect(worth(5), 1, "b")
    mark_by_hand(term.course, "a", 2, "Good.")
    term.export()
    term.set(DUE | {"extensions": {"a": 1}}, **LATE)
    assert f"a  {LAB.name}  was 19.8, and is 22" in term.export().stdout
    assert "Changed" not in term.export().stdout
    term.do("forget", "a")
    lines = term.do("log", "a").stdout.splitlines()
    assert [line.split("  ")[-1] for line in lines] == [
        "due: 2026-01-02 12:00 UTC",
        f"{QUESTION}: 2 of 2",
        f"{QUESTION}: comment 'Good.'",
        "mark: 19.8",
        "extension: 1 day",
        "mark: 22",
        "withdrew attempt 1",
        "mark: withdrawn",
    ]
    assert "(gradebook)" in lines[1] and "(course.json)" in lines[4]
    assert len(term.do("log").stdout.splitlines()) == len(lines) + 1


def test_formgrader_has_the_names_and_asks_for_no_more_autograding(term):
    term.set(DUE | {"handed_in": {"1": "2026-01-03 09:00"}, "extensions": {"1": 1}}, **LATE)
    term.download(500, worth(20), late=True, roster=canvas_gradebook([("Doe, <Jane>", 1)]))
    (shown,) = NbGraderAPI(term.course.directory).get_submissions(LAB.name)
    assert (shown["last_name"], shown["first_name"]) == ("Doe", "%3CJane%3E")
    assert shown["autograded"]
    with term.course.gradebook() as opened:
        assert opened.find_submission(LAB.name, "a_1").extension == timedelta(days=1)
