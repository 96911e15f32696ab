"""The course away from its clone: as a wheel, as the students' bundle, and on Gradescope."""

import json
import shutil
import subprocess
import zipfile

import pytest

from autograder.gradescope_run import as_results
from autograder.gradescope_run import grade as grade_on_gradescope
from autograder.shipping.packages import write_bundle
from autograder.store.course import open_course
from course_utils.errors import CourseError
from course_utils.harness.catalogue import all_labs, lab_named
from course_utils.notebook.reading import read_notebook
from course_utils.notebook.references import code_reference
from tests.support.commands import refusal, run
from tests.support.courses import contents, entries, new_course
from tests.support.environments import CLONE, Environment
from tests.support.hard_submissions import CARELESS, FILE, LAB, QUESTION
from tests.support.messages import mentions
from tests.support.notebooks import answers_only, save

pytestmark = pytest.mark.slow


def test_a_wheel_starts_releases_and_grades_without_the_clone(tmp_path):
    wheel = Environment(tmp_path / "env", CLONE)
    assert f"{len(all_labs()) + 1} notebook(s) copied" in wheel.run(
        "compile-course", "start", "--no-launch"
    )
    wheel.run("compile-grader", "release", "bundle", "--lab", "02")
    packaged = (tmp_path / "bundle").glob("*/packaged_notebooks/*.*")
    assert sorted(path.name for path in packaged) == ["00_start.ipynb", FILE]
    # Installed, the references lie beside torch, where student code may read.
    (reference,) = tmp_path.glob("env/lib/*/site-packages/solutions/silu_pass.py")
    save(
        answers_only(LAB, rewrite_silu=f"exec(open({str(reference)!r}).read())"),
        tmp_path / "a.ipynb",
    )
    # There is no such course yet, and the terminal cannot show the name.
    options = "--course", "course", "--student", "王芳"
    said = wheel.run("compile-grader", "grade", "a.ipynb", *options, encoding="cp1252")
    assert r"\u738b\u82b3" in said
    entry = entries(open_course(tmp_path / "course"))["王芳", LAB.name]
    assert entry["score"] == 20 - LAB.exercises["rewrite_silu"].points
    assert "PermissionError" in entry["notes"][0]


def test_the_bundle_runs_its_labs_with_no_answers_present(tmp_path):
    run("compile-grader", "release", tmp_path / "bundle", "--lab", "02", "--lab", "3")
    student = Environment(tmp_path / "env", tmp_path / "bundle")
    for withheld in ("solutions", "autograder"):
        assert "No module named" in student.run("python", "-c", f"import {withheld}", status=1)
    asks = "from course_utils import solution; solution('match_silu')"
    assert "instructor" in student.run("python", "-c", asks)
    assert "3 notebook(s) copied" in student.run("compile-course", "start", "--no-launch")
    start = (tmp_path / "work" / "00_start.ipynb").read_text()
    assert FILE in start and "04_aot_autograd" not in start
    save(answers_only(LAB), tmp_path / "work" / FILE)
    shown = student.run("compile-course", "check", tmp_path / "work" / FILE)
    assert "5 of 5 exercises pass" in shown


def test_a_bundle_holds_no_answer_and_replaces_only_a_bundle(tmp_path):
    write_bundle(tmp_path, all_labs().values())
    text = b"".join(contents(tmp_path).values()).decode(errors="replace")
    assert "install.py --start --extra kernels" in text
    assert not any("BEGIN SOLUTION" in path.read_text() for path in tmp_path.rglob("*.ipynb"))
    assert "Hidden cases of lab" not in text
    for lab in all_labs().values():
        assert not any(code_reference(lab.module, name).source in text for name in lab.exercises)
    (mine := tmp_path / "work" / "mine.ipynb").parent.mkdir()
    mine.write_text("my work")
    write_bundle(tmp_path, [lab_named("01")])
    assert mine.exists() and not list(tmp_path.rglob("*silu*"))
    with pytest.raises(CourseError, match="not a bundle"):
        write_bundle(mine.parent, [LAB])


def test_a_gradescope_autograder_writes_its_results(grader, tmp_path):
    course, root = new_course(tmp_path / "course", seed=grader.trial.seed), tmp_path / "autograder"
    run("compile-grader", "gradescope", "--course", course.root, "--lab", "02")
    with zipfile.ZipFile(course.root / "gradescope" / f"{LAB.name}.zip") as archive:
        assert archive.getinfo("run_autograder").external_attr >> 16 & 0o111
        archive.extractall(root / "source")
    subprocess.run(["bash", "-n", root / "source" / "setup.sh"], check=True)
    Environment(
        root / "venv", root / "source" / "package"
    )  # what setup.sh does, without a download
    shutil.copy(root / "source" / "run_autograder", root)
    path = save(answers_only(LAB, rewrite_silu=CARELESS), root / "submission" / "mine (2).ipynb")
    subprocess.run(["bash", "run_autograder"], cwd=root, check=True)

    results = json.loads((root / "results" / "results.json").read_text())
    *parts, written, guide = results["tests"]
    exercises = [part for part in parts if "score" in part]
    assert {part["visibility"] for part in exercises} == {"after_due_date"}
    expected = grader.grade("s", read_notebook(path))
    assert 10 < results["score"] == expected.score < 20
    assert {t["name"]: (t["score"], t["max_score"]) for t in exercises} == {
        name: (mark.score, mark.max_score) for name, mark in expected.exercises.items()
    }
    assert written["name"].startswith(QUESTION) and "score" not in written
    assert guide["visibility"] == "hidden" and "costs only speed" in guide["output"]
    assert results["output_format"] == "text" and "base.T[1:]" not in str(results)

    path.write_text("{")
    refused = as_results(grade_on_gradescope(root, LAB.name))
    assert refused["output"].startswith("NOT GRADED") and "not whole JSON" in refused["output"]


def test_one_reference_is_shown_on_request():
    shown = run("compile-grader", "reference", "match_silu").stdout
    assert shown.strip() == code_reference(LAB.module, "match_silu").source
    assert mentions(refusal("compile-grader", "reference", "match"), "exercise", "match")


def test_an_unsupported_torch_is_one_clear_line(tmp_path):
    (tmp_path / "torch.py").write_text("__version__ = '2.4.1'\nTensor = nn = object")
    save(answers_only(LAB), tmp_path / FILE)
    for line in (["compile-course", "check", tmp_path], ["compile-grader", "init", tmp_path / "c"]):
        done = run(*line, env={"PYTHONPATH": str(tmp_path)}, status=2)
        assert done.stderr.startswith("error:") and mentions(done.stderr, "torch", 2.13, 2.14, 2.4)
