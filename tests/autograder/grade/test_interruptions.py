"""A batch that is stopped leaves a whole course, and the next run does only what is left."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from functools import partial

import psutil
import pytest

from autograder.store.settings import SETTINGS
from tests.support.commands import command_line, refusal, still_running
from tests.support.courses import entries, grade, new_course
from tests.support.hard_submissions import FILE, LAB, ROWS, hand_in

pytestmark = pytest.mark.slow

QUICK = ["careless", "clean"]


def graded_anew(done):
    return sorted(line.partition("  ")[0] for line in done.stdout.splitlines() if " of 20" in line)


@pytest.mark.skipif(sys.platform != "linux", reason="it sends signals to a process group")
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=lambda stop: stop.name)
def test_a_stopped_run_leaves_nothing_running_and_is_taken_up_again(tmp_path, stop):
    course = new_course(tmp_path / "course", cell_seconds=600)
    folder = hand_in(tmp_path / "in", [*QUICK, "loop in a cell"])
    (temporary := tmp_path / "tmp").mkdir()
    line = command_line("compile-grader", "grade", folder, "--course", course.root, "--jobs", 3)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = os.environ | {"TMPDIR": str(temporary)}
    # If the tests run as a shell's background job, they and their children ignore Ctrl-C.
    hear_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    apart = {"start_new_session": True, "preexec_fn": hear_ctrl_c}
    with subprocess.Popen(line, env=environment, **apart, **pipes) as grading:
        try:
            assert sorted(grading.stdout.readline().split()[0] for _ in QUICK) == QUICK
            family = psutil.Process(grading.pid).children(recursive=True)
            assert list(temporary.glob("compile-course-*"))
            assert "Another compile-grader" in refusal(*["compile-grader", *line[1:]])
        finally:
            os.killpg(grading.pid, stop)
        complaint = grading.communicate(timeout=120)[1]
    if stop == signal.SIGINT:
        assert (grading.returncode, "same command" in complaint) == (130, True)
        assert [entry["status"] for entry in entries(course).values()].count("graded") == 2
    assert still_running(family, seconds=30) == []
    assert not list(temporary.glob("compile-course-*"))
    with closing(sqlite3.connect(course.root / "gradebook.db")) as database:
        assert database.execute("pragma integrity_check").fetchall() == [("ok",)]

    (folder / "loop in a cell" / LAB.name / FILE).write_bytes(ROWS["clean"].files[FILE])
    assert graded_anew(grade(folder, course)) == ["loop in a cell"]
    assert [entry["status"] for entry in entries(course).values()] == ["graded"] * 3


def test_only_what_could_come_out_differently_is_graded_again(tmp_path):
    course, folder = new_course(tmp_path / "course"), hand_in(tmp_path / "in", QUICK)
    grade(folder, course)
    first = entries(course)
    with course.gradebook() as gradebook:  # as if a run had been killed between its two writes
        gradebook.find_grade("check_match_silu", LAB.name, LAB.name, "careless").auto_score = 0
        gradebook.db.commit()
    assert "2 unchanged." in grade(folder, course).stdout
    with course.gradebook() as gradebook:
        assert gradebook.find_grade("check_match_silu", LAB.name, LAB.name, "careless").score == 4
    (folder / "clean" / LAB.name / FILE).write_bytes(ROWS["utf-16"].files[FILE])
    done = grade(folder, course)
    assert (graded_anew(done), "1 graded, 1 unchanged." in done.stdout) == (["clean"], True)
    assert graded_anew(grade(folder, course, "--force", "--jobs", 1)) == QUICK
    assert entries(course) == first
    (course.root / SETTINGS).write_text(json.dumps({"format": 1, "seed": 6}))
    assert graded_anew(grade(folder, course)) == QUICK
