"""`grade --scheduler`, on a real Dask cluster whose processes listen on loopback."""

import socket
import subprocess
from multiprocessing import forkserver

import psutil
import pytest

from autograder.engine import cluster as grading
from autograder.store.course import open_course
from course_utils.errors import CourseError
from tests.support.commands import command_line, run, still_running
from tests.support.courses import entries, grade, new_course
from tests.support.hard_submissions import LAB, ROWS, hand_in, solved
from tests.support.notebooks import answers_only, save
from tests.support.own_labs import ONLY_SIGMOID, OWN, add_private_case, own_notebook

dask, distributed = pytest.importorskip("dask"), pytest.importorskip("distributed")
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("cluster")]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    loopback = dict.fromkeys(("dashboard_address", "worker_dashboard_address"), "127.0.0.1:0")
    local = {"host": "127.0.0.1", "local_directory": tmp_path_factory.mktemp("dask"), **loopback}
    forkserver.ensure_running()  # ours, which is warm, before Dask can choose what it imports
    with (
        dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"}),
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **local) as started,
    ):
        yield started


def test_the_marks_equal_a_local_run_s_though_a_worker_is_killed(cluster, tmp_path):
    chosen = ["careless", "clean", "crash in an answer", "truncated"]
    folder = hand_in(tmp_path / "in", {name: ROWS[name] for name in chosen})
    for number in range(2):
        save(solved("import time; time.sleep(1)"), folder / f"slow {number}" / "lab.ipynb")
    local, remote = new_course(tmp_path / "local"), new_course(tmp_path / "remote")
    grade(folder, local)

    options = "--course", remote.root, "--scheduler", cluster.scheduler_address
    line = command_line("compile-grader", "grade", folder, *options)
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if " of 20" in line)
        busy = next(w for w in list(cluster.scheduler.workers.values()) if w.processing)
        victim = psutil.Process(busy.pid)
        family = victim.children(recursive=True)
        victim.kill()
        assert "5 graded, 1 not graded." in process.communicate(timeout=600)[0]
    assert entries(remote) == entries(local)
    assert entries(remote)["slow 1", LAB.name]["score"] == 20
    assert family and not still_running(family)


def test_private_cases_and_own_labs_reach_the_workers(cluster, tmp_path):
    add_private_case(course := new_course(tmp_path / "course"))
    run("compile-grader", "new-lab", OWN, "--course", course.root)
    open_course(course.root)
    save(own_notebook(), tmp_path / "in" / "s" / "own.ipynb")
    save(answers_only(LAB, match_silu=ONLY_SIGMOID), tmp_path / "in" / "s" / "ours.ipynb")
    grade(tmp_path / "in", course, "--scheduler", cluster.scheduler_address, "--jobs", 1)
    assert 19 < entries(course)["s", LAB.name]["score"] < 20
    assert entries(course)["s", OWN]["score"] == 4


def test_workers_with_another_version_are_refused(cluster, monkeypatch):
    monkeypatch.setattr(grading, "course_digest", lambda: "another")
    with pytest.raises(CourseError, match="another version"):  # noqa: SIM117
        with grading.connect(cluster.scheduler_address):
            pass


def test_an_address_where_nothing_answers_is_explained():
    with socket.socket() as silent, dask.config.set({"distributed.comm.timeouts.connect": "1s"}):
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(CourseError, match="Dask scheduler"):  # noqa: SIM117
            with grading.connect(f"tcp://127.0.0.1:{silent.getsockname()[1]}"):
                pass
