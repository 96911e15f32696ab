"""Each LMS's download gives the right students, and the files that it takes back."""

import re

import pytest

from tests.support.commands import refusal
from tests.support.courses import entries, grade, rows
from tests.support.downloads import canvas_gradebook, table, unzipped, zipped
from tests.support.hard_submissions import LAB
from tests.support.messages import mentions
from tests.support.stub_engine import worth


class Class:
    def __init__(self, term):
        self.root, self.course, self.do = term.root, term.course, term.do
        self.upload = self.course.root / "upload" / LAB.name

    def grade(self, files, roster=None, encoding="utf-8"):
        options = self.roster(roster, encoding) if roster else []
        done = grade(zipped(self.root / "download.zip", files), self.course, *options)
        return done.stdout + done.stderr

    def export(self, roster):
        return self.do("export", *self.roster(roster)).stdout

    def roster(self, text, encoding="utf-8"):
        (path := self.root / "roster.csv").write_bytes(text.encode(encoding))
        return ["--roster", path]

    def refusal(self, files):
        path = zipped(self.root / "download.zip", files)
        return refusal("compile-grader", "grade", path, "--course", self.course.root)

    @property
    def totals(self):
        return {student: entry["total"] for (student, _), entry in entries(self.course).items()}


@pytest.fixture
def a_class(term):
    return Class(term)


@pytest.mark.parametrize("assignment", ["Lab_2", "lab_2_3", "Lab 2", LAB.name])
@pytest.mark.parametrize("receipts", [True, False])
def test_blackboard_both_ways(a_class, assignment, receipts):
    files = {}
    for user, day, points in [("40012", 2, 20), ("40012", 1, 5), ("40013", 1, 10), ("j_doe", 1, 5)]:
        start = f"{assignment}_{user}_attempt_2026-10-0{day}-14-03-22"
        files[f"{start}_work.ipynb"] = worth(points)
        files |= (
            {f"{start}.txt": f"Name: Zoë Student ({user})\r\nAssignment: x"} if receipts else {}
        )
    a_class.grade(files)
    assert a_class.totals == {"40012": 20, "40013": 10, "j_doe": 5}
    assert [path.name for path in a_class.upload.iterdir()] == ["blackboard.csv"]
    column = f"{LAB.name} [Total Pts: 22 Score] |534283"
    people = [f'"Student","No. {user}","{user}","",""' for user in a_class.totals]
    a_class.export(
        "\n".join([f'"Last Name","First Name","Username","Student ID","{column}"', *people])
    )
    header, *marks = table(a_class.upload / "blackboard.csv")
    assert header[:2] + header[-2:] == [
        "Username",
        column,
        "Feedback to Learner",
        "Feedback Format",
    ]
    assert [row[:2] for row in marks] == [["40012", "20"], ["40013", "10"], ["j_doe", "5"]]
    assert "20 of 22" in marks[0][-2] and marks[0][-2].isascii() and marks[0][-1] == "HTML"


def test_blackboards_receipt_says_where_a_username_begins(a_class):
    start = "Lab_2_s_1_attempt_2026-10-01-14-03-22"
    a_class.grade({f"{start}_w.ipynb": worth(20), f"{start}.txt": "Name: A Student (s_1)"})
    assert rows(a_class.course)["s_1", LAB.name]["name"] == "A Student"


@pytest.mark.parametrize("joint", ["/", " - "], ids=["folders", "flat"])
def test_brightspace_both_ways(a_class, joint):
    attempts = {
        "41-77 - Zoë O'Neil - Sep 30, 2026 1159 PM": 0,
        "41-77 - Zoë O'Neil - Oct 1, 2026 103 PM": 20,
        "41-77 - Zoë O'Neil - Oct 1, 2026 1205 PM": 5,
        "42-77 - u42 Second Student - Oct 1, 2026 926 AM": 10,
    }
    files = {f"{start}{joint}my - lab.ipynb": worth(points) for start, points in attempts.items()}
    warnings = a_class.grade(files | {"index.html": "<html>"})
    assert mentions(warnings, "No id", "Brightspace") and "index.html" not in warnings
    assert a_class.totals == {"Zoë O'Neil_41": 20, "u42 Second Student_42": 10}
    header = "OrgDefinedId,Username,Last Name,First Name,End-of-Line Indicator"
    a_class.export(f"{header}\n#0071,#u41,O'Neil,Zoë,#\n#0072,#u42,Student,Second,#")
    a_class.do("link", "--suggested")
    pages = unzipped(a_class.upload / "brightspace-feedback.zip")
    assert [name.partition("/")[0] for name in pages] == list(attempts)[1::2]
    assert "20 of 22" in next(iter(pages.values()))
    assert table(a_class.upload / "brightspace.csv") == [
        ["OrgDefinedId", "Username", f"{LAB.name} Points Grade", "End-of-Line Indicator"],
        ["#0071", "#u41", "20", "#"],
        ["#0072", "#u42", "10", "#"],
    ]


@pytest.mark.parametrize(
    ("others", "roster"),
    [
        (["team_4_4188_9005_work.ipynb"], None),
        (["doej_4101_9001_work.ipynb"], None),
        ([], canvas_gradebook([("Doe, J", 4104)])),
    ],
    ids=["other teams", "other students", "a roster"],
)
def test_a_canvas_group_whose_name_ends_in_a_number(a_class, others, roster):
    a_class.grade(dict.fromkeys(["team_3_4104_9002_work.ipynb", *others], worth(20)), roster)
    assert "4104" in [row[1] for row in table(a_class.upload / "canvas.csv")]
    assert all(int(row[1]) > 4000 for row in table(a_class.upload / "canvas.csv")[2:])
    assert "team3_4104_9002_feedback.ipynb" in unzipped(a_class.upload / "canvas-feedback.zip")


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["team_3_4104_9002_w.ipynb"], "user 3.*user 4104.*team_3"),
        (["a_1_2_w.ipynb", "B_7_assignsubmission_file_w.ipynb"], "No one LMS"),
        (["a_1_2_w.ipynb", "Lab_2_40012_attempt_2026-10-01-14-03-22_w.ipynb"], "No one LMS"),
        (["a_1_2_L_u_attempt_2026-10-01-14-03-22_w.ipynb"], "could be Canvas's or Blackboard's"),
        (["ann.ipynb", "bob.ipynb"], "no LMS"),
        (["1-7 - A - 01-10-2026 1403/w.ipynb"], "time.*01-10-2026 1403"),
        ([f"1-7 - {name} - Oct 1, 2026 103 PM/w.ipynb" for name in "AB"], "same Brightspace id"),
        ([f"{lab}_u_attempt_2026-10-01-14-03-22_w.ipynb" for lab in "AB"], "another Blackboard"),
    ],
)
def test_a_download_that_would_need_a_guess_is_refused(a_class, names, cause):
    assert re.search(cause, a_class.refusal(dict.fromkeys(names, worth(20))))
    assert not (a_class.course.root / "attempts").exists()


def test_canvas_takes_anonymous_feedback_and_the_mark_follows_once_names_are_shown(a_class):
    assert "hides the names" in a_class.grade({"anon_aB3xZ_9001_work.ipynb": worth(20)})
    feedback = a_class.upload / "canvas-feedback.zip"
    assert list(unzipped(feedback)) == ["anon_aB3xZ_9001_feedback.ipynb"]
    assert not (a_class.upload / "canvas.csv").exists()
    a_class.grade({"doej_41_9001_work.ipynb": worth(20)})
    assert a_class.totals == {"anon_aB3xZ": 20}
    assert table(a_class.upload / "canvas.csv")[2:] == [["doej", "41", "", "", "", "20"]]
    assert list(unzipped(feedback)) == ["doej_41_9001_feedback.ipynb"]


NAMES = {103: "Jiří Dvořák", 104: "Łukasz Wójcik", 105: "Małgorzata Żak"}
WORKSHEET = "Identifier,Full name,Status\n" + "".join(
    f"Participant {number},{name},Submitted for grading\n" for number, name in NAMES.items()
)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1250"])
@pytest.mark.parametrize("given", ["Participant", "Teilnehmer", None])
def test_moodles_ids_are_trusted_before_names(a_class, given, encoding):
    files = {
        f"{given or name}_{n}_assignsubmission_file_/w.ipynb": worth(20)
        for n, name in NAMES.items()
    }
    a_class.grade(files, WORKSHEET, encoding)
    marks = sorted(row[:3] for row in table(a_class.upload / "moodle.csv")[1:])
    assert marks == [[f"Participant {number}", name, "20"] for number, name in NAMES.items()]
    assert len(unzipped(a_class.upload / "moodle-feedback.zip")) == 3


def test_a_moodle_groups_number_is_not_taken_for_a_participants(a_class):
    warnings = a_class.grade({"Team Red_103_assignsubmission_file_/w.ipynb": worth(20)}, WORKSHEET)
    assert "of Team Red_103 to Jiří Dvořák" in warnings
    assert not (a_class.upload / "moodle.csv").exists()


def test_canvass_gradebook_needs_no_section_and_a_later_roster_takes_no_id_away(a_class):
    a_class.grade({"u1/w.ipynb": worth(20), "u2/w.ipynb": worth(5)})
    whole = canvas_gradebook([("One, Student", 1), ("Two, Student", 2)])
    cut = whole.replace(",Section 1", "").replace(",Section", "").replace(",,,,,", ",,,,")
    for roster in (whole, cut):
        a_class.export(roster)
        assert [row[1::4] for row in table(a_class.upload / "canvas.csv")[2:]] == [
            ["1", "20"],
            ["2", "5"],
        ]
    assert a_class.export("Username\nu1\nu2").startswith("2 final")
    assert len(table(a_class.upload / "canvas.csv")[2:]) == 2
