"""The site, with the start notebook in place of all the labs."""

import json
import subprocess
import sys

import nbformat
import pytest

from autograder.build.forms import solved_notebook
from autograder.build.syllabus import syllabus
from course_utils.harness.catalogue import all_labs, lab_named
from tests.environments import CLONE
from website import lessons
from website.links import broken_links


@pytest.mark.slow
def test_the_site_has_outputs_and_a_way_to_colab_and_no_answer(tmp_path):
    options = tmp_path / "site", "--no-labs", "--repository", "some/course"
    subprocess.run([sys.executable, "-m", "website", *options], cwd=CLONE, check=True)
    page = (tmp_path / "site" / "notebooks" / "00_start.html").read_text()
    assert "Call 3 agrees with eager: True" in page and ".svg" in page
    assert "NotImplementedError" in page and "startswith" not in page
    assert "/github/some/course/blob/gh-pages/run/00_start.ipynb" in page
    assert "some/course/archive" in (tmp_path / "site" / "run" / "00_start.ipynb").read_text()


def test_an_output_that_shows_a_program_to_be_found_is_withheld(monkeypatch):
    solved = solved_notebook(lab := lab_named("02"))
    for cell in solved.cells:
        cell.outputs = [nbformat.v4.new_output("stream", text=f"ran {cell.source}")]
    monkeypatch.setattr(lessons, "_executed", lambda lab, cache: solved)
    outputs = json.dumps([cell.get("outputs") for cell in lessons.lesson_page(lab, None).cells])
    assert "rewrite_silu(" in outputs and "give the exercise away" in outputs
    assert "break_squares" not in outputs and "def match_silu" not in outputs


def test_a_broken_link_is_found(tmp_path):
    bad = ["gone.html", "a.html#gone", "#gone"]
    links = "".join(f'<a href="{url}">' for url in (*bad, "a.html#top", "https://example.org"))
    (tmp_path / "a.html").write_text(f'<p id="top">{links}<script src="//example.org/x.js">')
    assert list(broken_links(tmp_path)) == [f"a.html: {u}" for u in (*bad, "//example.org/x.js")]


def test_the_readme_has_the_syllabus():
    table = syllabus(all_labs().values(), "notebooks/{}.ipynb")
    assert table in (CLONE / "README.md").read_text(), f"Put this in README.md:\n{table}"
