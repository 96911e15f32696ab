"""The site, built for one lab."""

import json

import nbformat
import pytest
from bs4 import BeautifulSoup
from playwright.sync_api import sync_playwright

from autograder.build.forms import solved_notebook
from autograder.build.syllabus import syllabus
from course_utils.harness.catalogue import all_labs, lab_named
from course_utils.views.charts import SMALL_TEXT_POINTS, WIDTH_INCHES
from tests.support.browser import find_chromium
from tests.support.environments import CLONE
from website import lessons
from website.__main__ import app
from website.links import broken_links


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built") / "site"
    options = folder, "--lab", "17", "--repository", "some/course"
    assert app.run(list(map(str, options))) == 0
    return folder


@pytest.mark.slow
@pytest.mark.xdist_group("site")
def test_the_site_has_outputs_and_a_way_to_colab_and_no_answer(site):
    page = (site / "notebooks" / "00_start.html").read_text()
    assert "Call 3 agrees with eager: True" in page and ".svg" in page
    assert "NotImplementedError" in page and "startswith" not in page
    assert "/github/some/course/blob/gh-pages/run/00_start.ipynb" in page
    assert "some/course/archive" in (site / "run" / "00_start.ipynb").read_text()
    assert 'href="https://github.com/some/course"' in page
    for name in ("index.html", "docs/students.html"):
        text = BeautifulSoup((site / name).read_bytes(), "html.parser").get_text()
        assert "git clone https://github.com/some/course.git\ncd course\nmake start" in text
    assert sorted(path.stem[:2] for path in site.glob("notebooks/*")) == ["00", "17"]


@pytest.mark.slow
@pytest.mark.xdist_group("site")
def test_a_lesson_can_be_read_on_a_phone(site):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium())
        tab = browser.new_page(viewport={"width": 390, "height": 800})
        tab.goto((site / "notebooks" / "17_debugging.html").as_uri())
        assert "give the exercise away" not in tab.content()
        assert tab.get_by_text("Here is such a model").bounding_box()["y"] < 800
        assert tab.evaluate("document.documentElement.scrollWidth") == 390
        pictures = tab.locator("article img").all()
        assert [picture.get_attribute("alt") for picture in pictures] == [
            *("The time of each call", "The minimiser's trials"),
            "A graph of pow_19, sqrt_18",
        ]
        label = SMALL_TEXT_POINTS / 72 * pictures[0].bounding_box()["width"] / WIDTH_INCHES
        assert label >= 10  # pixels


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
