"""Who is who, and what was decided, does not depend on today's roster or gradebook."""

from datetime import timedelta

import pytest
from nbgrader.apps.api import NbGraderAPI

from course_utils.harness.catalogue import lab_named
from tests.support.courses import entries, page, text_of
from tests.support.downloads import canvas_gradebook, table
from tests.support.hard_submissions import FILE, LAB, QUESTION
from tests.support.messages import mentions
from tests.support.stub_engine import mark_by_hand, worth
from tests.support.terms import DUE, LATE, moodle, worksheet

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


def test_a_worksheet_that_the_download_contradicts_swaps_no_marks(term):
    wrong = worksheet((2, "Ann Lee", "ann"), (1, "Bo Ek", "bo"), (3, "Cy Ho", "cy"))
    term.set({"zero_for_no_work": True})
    term.grade(moodle(Ann_Lee_1=worth(20), Bo_Ek_2=worth(5)), roster=wrong)
    term.do("link", "--suggested")
    assert term.uploaded(system="moodle") == {} and "The worksheet gives" in term.report
    term.export(roster=worksheet((1, "Ann Lee", "ann"), (2, "Bo Ek", "bo"), (4, "Cy Ho", "cy")))
    assert term.uploaded(system="moodle") == {"1": "20", "2": "5", "4": "0.000001"}


def test_work_under_a_hidden_name_waits_if_a_setting_may_be_for_it(term):
    def sheet(*names):
        times = "1 January 2026, 9:00 AM", "3 January 2026, 9:00 AM"
        return worksheet(*((n + 1, name, name.lower(), times[n]) for n, name in enumerate(names)))

    term.export(roster="Name,Email\nAnn,ann@example.org\nBo,bo@example.org")
    term.set(DUE | {"extensions": {"bo@example.org": 1}}, **LATE, lms_time_zone="UTC")
    files = moodle(Participant_1=worth(20), Participant_2=worth(20))
    assert (
        "no names" not in term.grade(files, roster=sheet("", "").replace("@example.org", "")).stderr
    )
    assert term.uploaded(system="moodle") == {"1": "20"}
    term.export(roster=sheet("Ann", "Bo"))
    assert term.uploaded(system="moodle") == {"1": "20", "2": "20"}


def test_a_number_that_only_counts_the_rows_joins_nobody(term):
    term.folders(al=worth(20), roster="ID,Name,Username,Canvas ID\n1,Ann Lee,al,7")
    term.folders(bl=worth(5), roster="ID,Name,Username\n1,Bo Lee,bl")
    assert (term.uploaded(), term.outcomes()["bl"]) == ({"7": "20"}, ["no_lms_id"])


def test_a_later_roster_replaces_only_that_of_its_own_section(term):
    term.set({"zero_for_no_work": True})
    term.download(500, worth(20), roster=canvas_gradebook([("A, A", 1), ("B, B", 2), ("C, C", 3)]))
    term.export(roster=canvas_gradebook([("D, D", 4), ("E, E", 5)]))
    assert sorted(term.uploaded()) == list("12345")
    term.export(roster=canvas_gradebook([("A, A", 1), ("B, B", 2)]))
    assert sorted(term.uploaded()) == list("1245")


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
    assert mentions(term.export(status=2).stderr, "jsmith and 1", "same")
    term.set({"overrides": {"2": 15}})
    said = term.export(roster="Username,Student ID,Canvas ID\njsmith,2,1\nother,7,2", status=2)
    assert "2 could be jsmith or other" in said.stderr


@pytest.mark.parametrize(("key", "value"), [("overrides", 2), ("handed_in", "2026-01-01 09:00Z")])
def test_a_misspelt_name_holds_the_mark_that_it_may_be_meant_for(term, key, value):
    term.set({key: {"studnet_one": value}})
    said = term.folders(student_one=worth(20), another=worth(20)).stderr
    assert mentions(said, "mean", "student_one")
    assert term.outcomes() == {"another": 20, "student_one": ["name_in_settings"]}


def test_a_name_that_is_nobody_s_holds_each_mark_that_it_could_change(term):
    term.set(DUE | {"extensions": {"zz": 1}}, **LATE)
    term.collect(worth(20), 1, "early")
    term.collect(worth(20), 3, "late")
    assert term.outcomes() == {"early": 20, "late": ["name_in_settings"]}
    term.set({"excused": ["u1"]})
    term.download(500, worth(20))  # Canvas gives no login
    assert term.outcomes()["a_1"] == ["name_in_settings"]
    term.export(roster=canvas_gradebook([("A, A", 1)]))
    assert term.uploaded() == {"1": "EX"}


def teams(**of):
    rows = (f"{who},{number},{team}" for number, (who, team) in enumerate(of.items(), start=1))
    return "\n".join(["Username,Canvas ID,Team", *rows])


def test_a_word_for_no_team_makes_no_team(term):
    term.set({"teams": "Team"})
    term.folders(a=worth(20), b=worth(5), roster=teams(a="N/A", b="N/A"))
    assert term.uploaded() == {"1": "20", "2": "5"}


def test_teams_that_are_asked_for_after_a_later_roster_are_not_taken_from_it(term):
    first = teams(a="X", b="X", c="Y")
    term.folders(a=worth(20), c=worth(5), roster=first)
    term.export(roster=teams(a="X", b="Y", c="Y"))
    term.set({"teams": "Team"})
    term.export()
    assert term.uploaded() == {}
    term.export("--lab", 2, roster=first)
    assert term.uploaded() == {"1": "20", "2": "20", "3": "5"}


def test_nobody_gets_zero_whose_new_team_has_handed_in(term):
    term.set({"teams": "Team", "zero_for_no_work": True})
    term.folders(a=worth(20), roster=teams(a="X", b="Y", c="Z"))
    term.folders(b=worth(10), roster=teams(a="X", b="Y", c="Y"))
    assert term.outcomes() == {"a": 20, "b": ["team_changed"], "c": ["team_changed"]}


@pytest.mark.parametrize("linked_first", [True, False])
def test_two_marks_for_one_answer_wait_for_a_third_that_has_seen_both(term, linked_first):
    term.folders(a=worth(20, "So."), b=worth(20, "So."))
    for _ in range(linked_first):
        term.do("link", "a", "b")
    mark_by_hand(term.course, "a", 2, "One.")
    mark_by_hand(term.course, "b", 1, "Two.")
    term.do("link", "a", "b")
    assert term.outcome == ["changed_after_marking"] and "two marks (1 and 2)" in term.report
    assert all(each in page(term.course, "a") for each in ("One.", "Two."))
    mark_by_hand(term.course, "b", 1.5, "Three.")
    term.export()
    term.do("forget", "b")
    assert term.outcome == 21.5 and "One." not in page(term.course, "a")


def test_each_teammate_s_extension_in_the_gradebook_is_their_own_to_revoke(term):
    term.set(DUE | {"teams": "Team"}, **LATE)
    term.export(roster=teams(a="X", b="X"))
    term.collect(worth(10), 1, "b")
    term.collect(worth(20), 4)
    for days, mark in (({"a": 2, "b": 1}, "20"), ({"a": 0}, "17.8")):
        with term.course.gradebook() as opened:
            for who, each in days.items():
                opened.grant_extension(LAB.name, who, days=each)
        term.export()
        assert term.uploaded() == {"1": mark, "2": mark}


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


def test_a_command_that_fails_records_nothing(term, gradebook):
    mark_by_hand(term.course, "a_1", 1)
    term.export()
    mark_by_hand(term.course, "a_1", 2)
    term.set({"overrides": {"1": 5, "a_1": 6}})
    term.export(status=2)
    mark_by_hand(term.course, "a_1", 1)
    term.set()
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
