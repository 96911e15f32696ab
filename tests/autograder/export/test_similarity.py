"""Copies are flagged and shown side by side. Independent work is not."""

import ast
import json

import pytest

from autograder.export.similarity import MIN_FINGERPRINTS, fingerprints, pairs_in
from course_utils.harness.catalogue import all_labs
from course_utils.notebook.notes import NoteKind
from course_utils.notebook.references import code_reference
from tests.answers import answers_of
from tests.support.commands import run
from tests.support.courses import entries, grade, new_course, page, text_of
from tests.support.downloads import zipped
from tests.support.hard_submissions import LAB, UNTOUCHED
from tests.support.messages import count_of
from tests.support.notebooks import cell_of
from tests.support.stub_engine import stub_engine, worth

pytestmark = pytest.mark.slow


def disguised(source):
    """With other names, docstring and layout, and a line more."""
    tree = ast.parse(source)
    stored = [
        n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)
    ]
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and node.id in stored:
            node.id = f"my_{node.id}_value"
        if isinstance(node, ast.FunctionDef) and ast.get_docstring(node):
            node.body[:1] = ast.parse("'''All my own work.'''\nprint('starting')\nunused = 0").body
    return f"# Mine\n{ast.unparse(tree)}"


def independent(lab, name):
    """The right answers that were written anew, and not made by editing the reference."""
    own = (answer for answer in answers_of(lab) if answer.exercise == name and not answer.fails)
    return [answer.source for answer in own if isinstance(answer.change, str)]


def test_disguised_copies_of_long_answers_are_found_and_independent_answers_seldom():
    found, accused, independents = [], [], 0
    for lab, name in [(each, name) for each in all_labs().values() for name in each.exercises]:
        reference, honest = code_reference(lab.module, name).source, independent(lab, name)
        codes = {f"honest {number}": code for number, code in enumerate(honest)}
        independents += len(codes)
        if false_flags := pairs_in(name, codes, reference):
            accused += [pair.exercise for pair in false_flags]
            continue  # a copy of one of the two is like both
        for other, code in {None: reference, **codes}.items():
            pairs = pairs_in(name, codes | {"copier": disguised(code)}, reference)
            assert all({pair.student, pair.other} == {"copier", other} for pair in pairs)
            found.append((len(fingerprints(code)) >= MIN_FINGERPRINTS, bool(pairs)))
    long = [is_found for is_long, is_found in found if is_long]
    print(f"Of {len(found)} copies {len(long)} are long enough, and {sum(long)} are found.")
    print(f"Of {independents} independent answers, {len(accused)} are flagged.")
    assert accused == ["TinyShapeEnv", "lower_for_device"]  # their contracts leave little room
    assert sum(long) >= 0.9 * len(long) > 100


def test_stubs_and_what_the_whole_class_writes_alike_are_no_copies():
    reference = code_reference(LAB.module, "match_silu").source
    stub = cell_of(UNTOUCHED, "match_silu").source
    assert pairs_in("match_silu", {"a": stub, "b": stub}, reference) == []
    usual = code_reference(LAB.module, "remove_dead_code").source
    assert pairs_in("match_silu", {str(n): usual for n in range(20)}, reference) == []
    assert len(pairs_in("match_silu", {str(n): reference for n in range(20)}, reference)) == 20


def test_the_report_shows_a_pair_side_by_side_and_no_mark_changes(tmp_path):
    def notebook(code):
        content = json.loads(worth(20))
        content["cells"][0]["source"] += f"\n{code}  # <script>"
        return json.dumps(content)

    shared = code_reference("conv_bn", "fold_modules").source
    files = {
        "a/w.ipynb": notebook(shared),
        "b/w.ipynb": notebook(disguised(shared)),
        "c/w.ipynb": worth(20),
    }
    course = new_course(tmp_path / "course")
    with stub_engine():
        grade(zipped(tmp_path / "in.zip", files), course)
    found = [(entry["total"], entry["flags"]) for entry in entries(course).values()]
    assert found == [(20, ["similar"]), (20, ["similar"]), (20, [])]
    assert count_of(NoteKind.SIMILAR, text_of(course.root / "report.html"), name="match_silu")
    assert "much like" not in page(course, "a")
    side_by_side = course.root / "report" / f"{LAB.name}-similar.html"
    assert "All my own work" in text_of(side_by_side) and "<script>" not in side_by_side.read_text()
    run("compile-grader", "forget", "b", "--course", course.root)
    assert not side_by_side.exists()
