"""The mark in the upload is right, whatever came before. The engine is a stub here."""

import resource
import signal
import sys

import pytest

from course_utils.harness.catalogue import all_labs
from tests.support.commands import refusal
from tests.support.courses import SEED, column, entries, grade, page, rows, with_late_penalty
from tests.support.downloads import canvas_gradebook, collected
from tests.support.hard_submissions import FILE, LAB, QUESTION
from tests.support.messages import mentions
from tests.support.stub_engine import TRUNCATED, mark_by_hand, worth


def test_an_upload_with_the_bytes_of_an_earlier_one_is_the_latest(term):
    for upload, points in [(500, 20), (600, 5), (700, 20)]:
        term.download(upload, worth(points))
        assert term.uploaded() == {"1": str(points)}
    assert "1 unchanged" in term.download(600, worth(5)).stdout
    assert term.uploaded() == {"1": "20"}


def test_an_older_upload_that_is_seen_last_does_not_count(term):
    term.download(600, worth(5))
    term.download(500, worth(20))
    assert term.uploaded() == {"1": "5"}


def test_an_old_download_never_undoes_an_emailed_notebook(term):
    term.download(500, worth(5))
    term.email(worth(20))
    term.do("accept", "a_1", "--lab", 2)
    term.download(500, worth(5), "--force")
    assert term.uploaded() == {"1": "20"}
    term.set(seed=SEED + 2)
    term.download(500, worth(5))
    assert term.uploaded() == {"1": "20"}


def test_a_download_unpacked_over_an_older_one_counts_for_its_new_file(term):
    (folder := term.root / "in").mkdir()
    for upload, points in [(500, 20), (600, 5)]:
        (folder / f"a_1_{upload}_{FILE}").write_text(worth(points))
        grade(folder, term.course)
    assert term.uploaded() == {"1": "5"}
    assert "1 unchanged." in grade(folder, term.course).stdout


def test_an_order_that_rests_on_seeing_holds_the_mark_until_one_is_picked(term):
    term.email(worth(20))
    term.email(worth("20 # the same"))
    assert term.outcome == 20
    term.download(500, worth(5))
    assert (
        term.outcome == ["unsure_order"] and column(term.course, "flags")["a_1"] == "unsure_order"
    )
    assert mentions(term.report, "attempt 3", "after", "attempt 1")
    term.do("pick", "a_1", "--lab", 2, "--attempt", 1)
    assert term.uploaded() == {"1": "20"}
    term.download(600, worth(10))
    assert term.outcome == ["later_attempt"]
    term.do("pick", "1", "--lab", 2, "--attempt", "latest")
    assert term.uploaded() == {"1": "10"}
    term.email(worth(15))
    assert term.outcome == ["unsure_order"]


def test_a_bad_pick_is_explained(term):
    term.download(500, TRUNCATED)
    for student, attempt, cause in [
        ("a_1", "1", "Attempt 1 has no mark. 02_silu_pass.ipynb is not a notebook"),
        ("a_1", "2", "has no attempt 2 at 02_silu_pass, only 1"),
        ("a_1", "best", "takes a number or the word latest"),
        ("b", "1", "has no 02_silu_pass by 'b'"),
    ]:
        options = "--course", term.course.root, "--lab", 2, "--attempt", attempt
        assert cause in refusal("compile-grader", "pick", student, *options)


@pytest.mark.parametrize("student", ["a_1", "1", "u1"])
def test_a_known_student_who_only_emails_a_lab_gets_a_row(term, student):
    other = all_labs()["03_conv_bn"]
    term.download(500, worth(20))
    if student == "u1":
        (term.course.root / "roster.csv").write_text(canvas_gradebook([("A, A", 1)]))
    term.email(worth(10, lab=other), student)
    assert term.uploaded(other) == {"1": "10"}
    assert {who for who, _ in entries(term.course)} == {"a_1"}


def test_an_email_under_a_login_and_a_later_upload_are_one_students(term):
    (term.course.root / "roster.csv").write_text(canvas_gradebook([("A, A", 1)]))
    term.email(worth(5), "u1")
    term.download(500, worth(20))
    term.do("pick", "a_1", "--lab", 2, "--attempt", 2)
    assert (term.uploaded(), list(entries(term.course))) == ({"1": "20"}, [("u1", LAB.name)])


def test_a_late_penalty_follows_extensions_and_marks_with_no_grading(term):
    with_late_penalty(term.course, due_day=1)
    (term.course.root / "roster.csv").write_text("Username,Canvas ID\na_1,1")
    grade(collected(term.course.root / "submitted", "a_1", worth(20), day=2), term.course)
    mark_by_hand(term.course, "a_1", 2)
    term.do("export")
    assert (term.uploaded(), rows(term.course)["a_1", LAB.name]["late_penalty"]) == (
        {"1": "0"},
        "22",
    )
    with term.course.gradebook() as gradebook:
        gradebook.grant_extension(LAB.name, "a_1", days=1)
    term.do("export")
    assert term.uploaded() == {"1": "22"}
    with term.course.gradebook() as gradebook:
        assert not gradebook.find_submission(LAB.name, "a_1").late_submission_penalty


@pytest.mark.parametrize("content", [None, b"", b"junk" * 99, "half"])
def test_a_lost_gradebook_is_named_and_made_again(term, content):
    term.download(500, worth(20))
    mark_by_hand(term.course, "a_1", 1.5, "Say why.")
    term.do("export")
    path, release = term.course.root / "gradebook.db", term.course.notebook("release", LAB.name)
    release.write_text(mine := release.read_text().replace("Exercise 1", "Task 1"))
    content = path.read_bytes()[:70_000] if content == "half" else content
    path.unlink() if content is None else path.write_bytes(content)
    assert "gradebook.db has lost 1 submission(s)" in term.do("export").stderr
    assert term.uploaded() == {"1": "21.5"} and "Say why." in page(term.course, "a_1")
    with term.course.gradebook() as gradebook:
        assert gradebook.find_submission(LAB.name, "a_1").score == 21.5
    assert release.read_text() == mine
    assert not content or path.with_name("gradebook-damaged.db").read_bytes() == content
    assert term.do("export").stderr == ""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it limits the size of files")
def test_a_disk_that_fills_gives_an_error_and_the_earlier_marks(term):
    def no_room():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (600, 600))

    term.download(500, worth(20))
    # Python would cache a module that is cut short, and then fail to import it in other tests.
    limited = {"preexec_fn": no_room, "env": {"PYTHONDONTWRITEBYTECODE": "1"}}
    mark_by_hand(term.course, "a_1", 2)
    done = term.export(status=2, **limited)
    assert "error: " in done.stderr and "Traceback" not in done.stderr
    assert term.uploaded() == {"1": "20"}
    term.do("export")
    assert term.uploaded() == {"1": "22"}
    assert not list(term.course.root.glob("*/**/.*"))


def test_regrade_needs_no_download_and_names_only_those_whose_marks_change(term):
    term.download(500, worth(20))
    term.email(worth(None), "b")
    next(term.root.glob("*.zip")).unlink()
    term.set(seed=SEED + 1)
    lines = term.do("regrade", "--lab", 2).stdout.splitlines()
    assert lines[:2] == [
        f"a_1  {LAB.name}  10 of 20  was 20",
        "2 regraded, and 1 score(s) changed.",
    ]
    assert term.uploaded() == {"1": "10"}
    assert mentions(term.do("regrade", "--lab", 3, status=2).stderr, "no notebook", "03_conv_bn")


def test_every_export_shows_one_total(term):
    term.download(500, worth(10))
    mark_by_hand(term.course, "a_1", 1.5)
    term.do("export")
    row = rows(term.course)["a_1", LAB.name]
    entry = entries(term.course)["a_1", LAB.name]
    assert (entry["total"], entry["max_total"], entry["score"]) == (11.5, 22, 10)
    assert (row["total"], row["max_total"], term.uploaded()) == ("11.5", "22", {"1": "11.5"})
    assert "11.5 of 22" in page(term.course, "a_1") and "notebook 11.5 " in term.report
    assert "11.5 of 22" in term.do("explain", "a_1", "--lab", 2).stdout


def test_the_report_flags_an_untouched_notebook_and_lists_what_is_to_mark(term):
    term.download(500, worth(None))
    term.email(worth(20, "So."), "b")
    held, flagged = term.report.split("Students by")[0].split("Worth a look")
    assert "a_1" in flagged and "handed in untouched" in flagged
    assert f"b : {QUESTION} is not marked" in held and "a_1" not in held
    assert column(term.course, "flags")["a_1"] == "untouched"


def test_forget_removes_the_pages_and_a_file_graded_again_comes_back_alone(term):
    term.download(500, worth(10))
    term.email(worth(20))
    assert "was 10, and is withdrawn" in term.do("forget", "a_1").stdout
    assert term.uploaded() == {}
    assert not list(term.course.root.glob("*/a_1/**/*.html"))
    assert not list(term.course.root.glob("submitted/*"))
    assert "a_1" not in term.report and entries(term.course) == {}
    term.download(500, worth(10))
    assert term.uploaded() == {"1": "10"}


@pytest.mark.parametrize("name", ["attempt.json", "verdicts.json", "journal.jsonl"])
def test_a_damaged_file_of_the_store_is_named_and_no_export_changes(term, name):
    term.download(500, worth(20))
    next(term.course.root.rglob(name)).write_text("{")
    assert f"{name} is damaged" in term.do("export", status=2).stderr
    assert term.uploaded() == {"1": "20"}


@pytest.mark.parametrize("name", [FILE, f"{LAB.name}.pdf"])
def test_an_unusable_file_is_known_again_by_its_bytes(term, name):
    (folder := term.root / "in" / "a_1").mkdir(parents=True)
    (folder.with_name("b") / FILE).parent.mkdir()
    (folder.with_name("b") / FILE).write_text(worth(20))
    for content in ("%PDF one", "%PDF two", "%PDF one"):
        (folder / name).write_text(content)
        grade(folder.parent, term.course)
    assert len(list(term.course.root.glob("attempts/a_1/*/*/attempt.json"))) == 2


def test_an_older_upload_is_not_called_later_than_an_email(term):
    term.download(600, worth(20))
    term.email(worth("20 # the same"))
    term.download(500, worth(5))
    assert term.uploaded() == {"1": "20"}


def test_an_email_does_not_escape_nbgraders_own_late_penalty(term):
    with_late_penalty(term.course, due_day=1)
    term.collect(worth(20), 2, "a_1")
    term.email(worth("20 # the same"))
    assert "time_unknown" in term.outcome


def test_a_mark_given_anonymously_follows_a_student_whom_the_course_knows(term):
    term.grade({"a_1_100_w.ipynb": worth(5, lab=all_labs()["03_conv_bn"])})
    term.grade({f"anon_aB3xZ_500_{FILE}": worth(5)})
    mark_by_hand(term.course, "anon_aB3xZ", 2)
    term.download(500, worth(5))
    assert term.uploaded() == {"1": "7"}


def test_files_of_no_lab_can_be_put_aside(term):
    term.email("[]", "c")
    assert ("c", None) in entries(term.course)
    term.do("forget", "c", "--lab", "unknown")
    assert ("c", None) not in entries(term.course)
