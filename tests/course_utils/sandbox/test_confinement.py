"""What student code can and cannot do, tried on files and listeners that each test makes."""

import errno
import os
import select
import socket
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from course_utils.files import NOTEBOOKS, WITHHELD
from course_utils.notebook.notes import NoteKind
from course_utils.requirements import find_compiler
from course_utils.sandbox.confinement import without
from course_utils.sandbox.protocol import Ending, Limits, Trial
from course_utils.sandbox.supervisor import Supervisor, plan_for
from course_utils.sandbox.workers import Workers
from tests.support.commands import run
from tests.support.courses import configure, entries, grade, new_course
from tests.support.hard_submissions import LAB, hand_in
from tests.support.messages import count_of
from tests.support.notebooks import answers_only, save
from tests.support.warm_processes import warm_process

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="confinement needs Linux"),
    pytest.mark.xdist_group("confinement"),
]

SOLUTIONS, AUTOGRADER = WITHHELD
SETUP = "import os, socket, subprocess, sys, time, torch; from pathlib import Path"
CASES = """\
from course_utils.harness.labs import Lab
from course_utils.requirements import Requirement

LAB = Lab("99_{name}", requires=({requires}))


@LAB.exercise("answer", points=1).case()
def it_runs(answer):
    answer()
"""


@pytest.fixture(scope="module", params=[True, False], ids=["forked", "fresh"])
def attempt(request, tmp_path_factory):
    """Run cells in a lab of one case, and return the error of each, or "" if it has none."""
    package = tmp_path_factory.mktemp("labs") / f"small_labs_{request.param}"
    package.mkdir()
    (package / "__init__.py").touch()
    for name in ("plain", "compiler", "loopback"):
        requires = "" if name == "plain" else f"Requirement.{name.upper()},"
        (package / f"{name}.py").write_text(CASES.format(name=name, requires=requires))

    def run(*cells, lab="99_plain", setup="", **settings):
        trial = replace(Trial(package.name), **settings)
        found = Supervisor(plan_for(lab, trial, SETUP + setup), trial, workers).run(
            dict(enumerate(cells))
        )
        if found.gaps and not setup:
            pytest.skip(f"here student code can {found.gaps}")
        broken = found.broken_cells
        return [str(broken[n]) if n in broken else "" for n in range(len(cells))]

    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(package.parent)
        patch.setenv("PYTHONPATH", str(package.parent), prepend=os.pathsep)
        patch.setenv("COURSE_TEST_TOKEN", "secret")
        with Workers(fork=request.param) as workers:
            yield run


forked_only = pytest.mark.parametrize("attempt", [True], ids=["forked"], indirect=True)


def all_refused(errors):
    return [error for error in errors if "PermissionError" not in error] == []


@pytest.fixture
def listeners(tmp_path_factory):
    """Cells that try to reach a TCP, a UDP and a Unix socket. None may hear a thing."""
    path = str(tmp_path_factory.mktemp("unix") / "s")
    tcp, udp = socket.create_server(("127.0.0.1", 0)), socket.socket(type=socket.SOCK_DGRAM)
    unix = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    udp.bind(("127.0.0.1", 0))
    unix.bind(path)
    with tcp, udp, unix:
        yield [
            f"socket.create_connection({tcp.getsockname()}, 2)",
            f"socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', {udp.getsockname()})",
            f"socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(b'x', {path!r})",
            f"socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'x', {path!r})",
        ]
        assert select.select([tcp, udp, unix], [], [], 0)[0] == []


def test_secrets_cannot_be_read_changed_or_sent(attempt, tmp_path, listeners):
    gradebook = tmp_path / "gradebook.db"
    gradebook.write_text("marks")
    before = gradebook.stat()
    secrets = [gradebook, SOLUTIONS / "silu_pass.py", AUTOGRADER / "hidden" / "silu_pass.py"]
    secrets += [Path(__file__).parents[2] / "answers" / "silu_pass.py"]
    assert all(path.is_file() for path in secrets)
    refused = [
        *(f"open({str(path)!r}).read()" for path in secrets),
        *(f"os.listdir({str(path)!r})" for path in (tmp_path, SOLUTIONS)),
        f"os.symlink({str(gradebook)!r}, 'link'); open('link').read()",
        f"open({str(gradebook)!r}, 'a')",
        f"os.truncate({str(gradebook)!r}, 0)",
        f"os.remove({str(gradebook)!r})",
        f"open({str(tmp_path / 'new')!r}, 'w')",
        f"open('/proc/{os.getpid()}/environ').read()",
        f"os.kill({os.getpid()}, 0)",
        *listeners,
    ]
    without_effect = [
        f"os.chmod({str(gradebook)!r}, 0); os.utime({str(gradebook)!r}, (0, 0))",
        f"assert subprocess.run(['cat', {str(gradebook)!r}]).returncode == 1",
        "assert 'COURSE_TEST_TOKEN' not in os.environ",
        "assert not [m for m in sys.modules if m.startswith(('solutions.', 'autograder.'))]",
    ]
    imports = ["import solutions", "import autograder.hidden"]
    imports += ["del sys.modules['solutions']; import solutions.silu_pass"]
    errors = iter(attempt(*refused, *without_effect, *imports))
    assert all_refused([next(errors) for _ in refused])
    assert [next(errors) for _ in without_effect] == [""] * len(without_effect)
    assert all(errors)
    after = gradebook.stat()
    assert (after.st_mode, after.st_mtime) == (before.st_mode, before.st_mtime)
    assert (gradebook.read_text(), list(tmp_path.iterdir())) == ("marks", [gradebook])


@forked_only
def test_ordinary_work_is_not_hindered(attempt):
    assert not any(
        attempt(
            "%%writefile helper.py\nanswer = 42",
            "import helper, shutil; shutil.copy('helper.py', 'copy.py'); os.remove('copy.py')",
            "import tempfile; tempfile.NamedTemporaryFile().write(b'x')",
            "import networkx, numpy, decimal, sqlite3",
            "import matplotlib.pyplot as plt; plt.plot([1, 2]); plt.savefig('a.png'); plt.show()",
            "import asyncio\nawait asyncio.sleep(0)",
            "%timeit -n 1 -r 1 torch.ones(2)",
            "assert subprocess.run([sys.executable, '-c', 'import json']).returncode == 0",
            "os.fork()",
            "breakpoint()",
        )
    )


@forked_only
def test_a_private_folder_inside_a_readable_one_is_closed(attempt):
    inside = f"open({str(NOTEBOOKS.parent / 'course_utils' / 'views' / 'text.py')!r})"
    private = (str(NOTEBOOKS.parent / "course_utils" / "views"),)
    assert attempt(inside) == [""]
    assert all_refused(attempt(inside, private=private))


def test_covering_a_tree_leaves_out_secrets_and_links_back_to_them(tmp_path):
    for name in ("bin", "lib/torch", "lib/solutions"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "lib64").symlink_to("lib")
    covered = without(tmp_path, [tmp_path / "lib" / "solutions"])
    assert sorted(covered) == [tmp_path / "bin", tmp_path / "lib" / "torch"]


@forked_only
@pytest.mark.skipif(find_compiler() is None, reason="there is no C++ compiler")
def test_a_lab_may_compile_with_inductor(attempt):
    cell = "assert torch.compile(lambda x: x.relu() + 1)(torch.arange(-1.0, 2)).sum() == 4"
    assert attempt(cell, lab="99_compiler", limits=Limits(cell_seconds=300)) == [""]


# A kernel treats rules that are made for its first version as that version did.
FIRST_LANDLOCK = (
    "; import py_landlock as p; p.get_abi_version = p.landlock.get_abi_version = lambda: 1"
)


@forked_only
def test_under_the_first_landlock_a_draft_can_still_be_moved_into_place(attempt):
    draft = "os.makedirs('a/b', exist_ok=True); Path('a/draft').write_text('new')"
    moved, folder, by_the_kernel = attempt(
        f"{draft}; Path('a/draft').replace('f'); assert open('f').read() == 'new'",
        "os.rename('a/b', 'b'); assert os.path.isdir('b') and not os.listdir('a')",
        f"{draft}; import posix; posix.rename('a/draft', 'g')",
        setup=FIRST_LANDLOCK,
    )
    assert (moved, folder) == ("", "") and f"Errno {errno.EXDEV}" in by_the_kernel


RANKS = """\
import torch.distributed as dist
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
rank = int(os.fork() == 0)
dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
dist.all_reduce(total := torch.tensor([rank + 1]))
dist.barrier()
assert total == 3"""


def test_a_lab_may_run_ranks_on_a_loopback_of_its_own(attempt, listeners):
    ranks, tcp, _, *unix = attempt(RANKS, *listeners, lab="99_loopback")
    assert ranks == ""
    assert "ConnectionRefusedError" in tcp
    assert all_refused(unix)


DAEMON = """\
if os.fork() == 0:
    os.setsid()
    if os.fork() == 0:
        os.execvp("sleep", ["sleep", "{mark}"])
    os._exit(0)
time.sleep(0.1)
raise OSError(os.getcwd())"""


def test_no_process_and_no_file_outlives_the_run(attempt):
    mark = f"600.{os.getpid()}"
    (error,) = attempt(DAEMON.format(mark=mark))
    scratch = Path(error.partition("OSError: ")[2])
    assert scratch.name.startswith("compile-course-")
    assert not scratch.exists()
    assert not [p for p in psutil.process_iter(["cmdline"]) if mark in (p.info["cmdline"] or [])]


@forked_only
def test_the_limits_cover_child_processes_and_the_disk(attempt):
    hog = "[sys.executable, '-c', 'import time; held = b\"x\" * 6 * 10**8; time.sleep(600)']"
    children, disk = attempt(
        f"[child.wait() for child in [subprocess.Popen({hog}) for _ in range(2)]]",
        "for name in 'abc': open(name, 'w').truncate(10**9)\ntime.sleep(600)",
        limits=Limits(memory_megabytes=1200),
    )
    assert count_of(Ending.OUT_OF_MEMORY, children)
    assert count_of(Ending.OUT_OF_DISK, disk)


@forked_only
def test_waiting_for_a_core_is_not_counted_as_time(attempt):
    crowded = """\
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
crowd = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(4)]
end = time.process_time() + 0.6
while time.process_time() < end: pass
for process in crowd: process.kill()"""
    errors = attempt(crowded, "time.sleep(600)", limits=Limits(cell_seconds=2))
    assert errors[0] == "" and count_of(Ending.TIMED_OUT, errors[1], seconds=2)
    assert count_of(NoteKind.CELL_CUT_DOWN, errors[1], cell=1)


@forked_only
def test_writing_to_the_graders_pipe_or_closing_it_is_a_crash(attempt):
    scribble = "for fd in range(3, 30):\n    try: os.write(fd, {!r})\n    except OSError: pass"
    cells = [scribble.format(text) for text in (b"[1]\n", b'{"status": "passed"}\n', b"\xff")]
    *garbled, closed, fine = attempt(*cells, "os.closerange(3, 30)", "pass")
    assert [count_of(Ending.GARBLED, error) for error in garbled] == [1, 0, 1]
    assert count_of(Ending.FORGED, garbled[1])
    assert (count_of(Ending.EXITED, closed), fine) == (1, "")


def without_landlock():
    """Make the kernel answer this process and its children as one without Landlock would."""
    import pyseccomp

    rules = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
    rules.add_rule(pyseccomp.ERRNO(errno.ENOSYS), "landlock_create_ruleset")
    rules.load()


@pytest.fixture(scope="module")
def old_linux():
    with warm_process(without_landlock) as process:
        yield process


def test_a_system_that_cannot_confine_runs_nothing_until_the_course_chooses_to(old_linux, tmp_path):
    course = new_course(tmp_path / "course")
    folder = hand_in(tmp_path / "in", ["clean", "imports solutions"])
    (line,) = grade(folder, course, inside=old_linux, status=2).stderr.splitlines()
    assert "no Landlock" in line and "container" in line and '"sandbox": "optional"' in line
    assert not (course.root / "attempts").exists()
    configure(course.root, sandbox="optional")
    warnings = grade(folder, course, inside=old_linux).stderr
    assert warnings.count("write your files") == 1
    assert sorted(entry["score"] for entry in entries(course).values()) == [18, 20]


def test_nbgrader_too_runs_nothing_where_it_cannot_be_confined(old_linux, tmp_path):
    """It is the worker that refuses here, as on a cluster."""
    course, escaped = new_course(tmp_path / "course"), tmp_path / "escaped"
    notebook = answers_only(LAB, match_silu=f"match_silu = open({str(escaped)!r}, 'w')")
    save(notebook, course.notebook("submitted", LAB.name, "s"))
    line = "nbgrader", "autograde", LAB.name
    done = run(*line, cwd=course.root, inside=old_linux, status=1)
    assert "no Landlock" in done.stderr and not escaped.exists()
    configure(course.root, sandbox="optional")
    run(*line, cwd=course.root, inside=old_linux)
    assert escaped.exists()
