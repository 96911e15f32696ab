"""A course that release acd82bd stored goes into the store with every mark and comment."""

import json
import shutil

import pytest

from autograder.store.course import open_course
from autograder.store.history_files import load_history
from course_utils.notebook.notes import NoteKind
from tests.stored import STORED
from tests.support.commands import disk_that_fills, run
from tests.support.courses import column, entries, grade, page
from tests.support.downloads import collected, zipped
from tests.support.hard_submissions import FILE, LAB, QUESTION
from tests.support.messages import mentions
from tests.support.stub_engine import TRUNCATED, stub_engine, worth

MARKS = {"1": "21.5", "2": "17.05", "3": ""}


@pytest.fixture
def root(tmp_path):
    shutil.unpack_archive(STORED / "course-format-1.zip", tmp_path / "course")
    with stub_engine():
        yield tmp_path / "course"


def export(root, **settings):
    return run("compile-grader", "export", "--course", root, **settings)


def totals(root):
    """By Canvas's id. The second student's written answer was never marked."""
    return {who[-1]: total for who, total in column(open_course(root), "total").items()}


def edit_result(root, student, **changes):
    path = root / "results" / student / f"{LAB.name}.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_notes_get_their_kinds_and_keep_their_text(root):
    notes = {
        "Cell 3 raised ValueError: {x}": NoteKind.CELL_ERROR,
        "Cell 4 was killed, so only its definitions were run.": NoteKind.CELL_CUT_DOWN,
        "Cell 4 did not finish in 4 seconds, so it was left out.": NoteKind.CELL_LEFT_OUT,
        "Cell 5 imports solutions, which a submission cannot use.": NoteKind.STORED_AS_TEXT,
    }
    texts = [*notes, f"{QUESTION} was changed after a person had marked it."]
    edit_result(root, "right_1", notes=texts)
    export(root)
    result = load_history(root, "right_1", LAB.name).attempts[-1].result
    assert {str(note): note.kind for note in result.notes} == notes
    entry = entries(open_course(root))["right_1", LAB.name]
    assert (entry["notes"], entry["held"]) == (list(notes), ["changed_after_marking"])


@pytest.mark.parametrize("writes", range(0, 22, 3))
def test_a_migration_that_is_cut_short_can_be_run_again(root, writes):
    with disk_that_fills(writes):
        export(root, status=2)
    assert "has lost" not in export(root).stderr
    assert totals(root) == MARKS and "Say why, too." in page(open_course(root), "right_1")
    assert len(list(root.glob("attempts/*/*/*/attempt.json"))) == 3


def test_an_old_download_still_undoes_nothing_and_a_new_one_counts(root):
    """careless_2's upload 12 was a poor one, which an emailed notebook then replaced."""
    (folder := root / "superseded" / "careless_2").mkdir(parents=True)
    (folder / f"{LAB.name}-0123456789ab.ipynb").write_text(worth(5))
    old = {f"careless_2_12_{FILE}": worth(5), "careless_2_11_copy.ipynb": worth(1)}
    grade(
        zipped(root.with_name("old.zip"), old | {f"cut_3_13_{FILE}": TRUNCATED}), open_course(root)
    )
    assert totals(root) == MARKS
    grade(zipped(root.with_name("new.zip"), {f"careless_2_99_{FILE}": worth(5)}), open_course(root))
    assert totals(root) == MARKS | {"2": "5"}


def test_regrade_gives_back_a_mark_that_an_unusable_upload_had_erased(root):
    (folder := root / "submitted" / "cut_3" / LAB.name).mkdir(parents=True)
    (folder / FILE).write_text(worth(20))
    for student in ("right_1", "careless_2"):
        (root / "submitted" / student / LAB.name / FILE).write_text(worth(10))
    export(root)
    assert totals(root) == MARKS
    run("compile-grader", "regrade", "--course", root)
    assert totals(root)["3"] == "20"


def test_a_result_is_not_tied_to_a_file_that_was_collected_over_its_own(root):
    marked = root / "autograded" / "right_1" / LAB.name
    (marked / "timestamp.txt").write_text("2026-01-01 09:00:00 UTC")
    collected(root / "submitted", "right_1", worth(5), day=2)
    assert mentions(export(root).stderr, "collected", "not graded")
    assert totals(root) == MARKS
    shutil.rmtree(root / "submitted" / "careless_2")
    grade(root / "submitted", open_course(root))
    assert totals(root) == MARKS | {"1": "5"}  # the mark was for another written answer


def test_a_gradebook_that_was_lost_before_the_migration_is_named(root):
    before = (root / "grades.csv").read_bytes()
    (root / "gradebook.db").unlink()
    assert mentions(export(root).stderr, "lost", "format-1/grades.csv")
    assert totals(root) == MARKS | {"1": "20"}
    assert (root / "format-1" / "grades.csv").read_bytes() == before


def test_a_better_file_beside_one_that_was_replaced_is_a_new_attempt(root):
    (folder := root / "superseded" / "careless_2").mkdir(parents=True)
    (folder / f"{LAB.name}-0123456789ab.ipynb").write_text(worth(5))
    files = {"careless_2/v1.ipynb": worth(5), "careless_2/v3.ipynb": worth(20)}
    grade(zipped(root.with_name("new.zip"), files), open_course(root))
    assert totals(root)["2"] == "20"


def test_the_graded_copy_of_an_old_download_may_have_had_a_higher_upload_id(root):
    (folder := root / "superseded" / "careless_2").mkdir(parents=True)
    (folder / f"{LAB.name}-0123456789ab.ipynb").write_text(worth(10))
    old = {"careless_2_12_draft.ipynb": worth(5), "careless_2_14_final.ipynb": worth(10)}
    for _ in range(2):
        grade(zipped(root.with_name("old.zip"), old), open_course(root))
        assert totals(root) == MARKS


def test_an_old_collection_does_not_undo_an_email_and_a_new_penalty_is_named(root):
    (folder := root / "superseded" / "right_1").mkdir(parents=True)
    (folder / f"{LAB.name}-0123456789ab.ipynb").write_text(worth(5))
    old = collected(root.with_name("collected"), "right_1", worth(5), day=1)
    for step in ("submitted", "autograded"):
        shutil.copy(next(old.glob("*/*/timestamp.txt")), root / step / "right_1" / LAB.name)
    (path := root / "grades.csv").write_text(path.read_text().replace("1.5,2,0", "1.5,2,5"))
    assert f"right_1  {LAB.name}  was 16.5, and is 21.5" in export(root).stdout
    grade(old, open_course(root))
    assert totals(root) == MARKS
