"""A student in JupyterLab, and a marker in formgrader."""

import re

import pytest
from playwright.sync_api import expect, sync_playwright

from course_utils.notebook.reading import answer_marker
from course_utils.notebook.references import code_reference
from course_utils.notebook.work_folder import copy_notebooks
from tests.support.browser import (
    SECONDS,
    cell_with,
    find_chromium,
    jupyterlab,
    open_notebook,
    run_all,
)
from tests.support.commands import run
from tests.support.courses import grade, new_course, page, rows
from tests.support.hard_submissions import FILE, LAB, QUESTION
from tests.support.notebooks import answers_only, save
from tests.support.stub_engine import stub_engine, worth

pytestmark = pytest.mark.slow

expect.set_options(timeout=1000 * SECONDS)


def test_a_typed_answer_passes_its_check_and_a_graph_appears(tmp_path):
    copy_notebooks(tmp_path)
    with jupyterlab(tmp_path) as tab:
        open_notebook(tab, FILE)
        run_all(tab)
        check = cell_with(tab, 'check("rewrite_silu")')
        drawing = cell_with(tab, re.compile(r"needs\(.*rewrite_silu.*show_rewrite", re.DOTALL))
        expect(check).to_contain_text("rewrite_silu: not attempted")
        expect(drawing).to_contain_text("This cell needs your")

        for name in ("match_silu", "safe_to_fuse", "rewrite_silu"):
            cell_with(tab, f"def {name}(").locator(".cm-content").click()
            tab.keyboard.press("ControlOrMeta+a")
            tab.keyboard.insert_text(code_reference(LAB.module, name).source)
            tab.keyboard.press("ControlOrMeta+Enter")
        for cell in (check, drawing):
            cell.locator(".cm-content").click()
            tab.keyboard.press("ControlOrMeta+Enter")
        expect(check).to_contain_text(f"all {len(LAB.exercises['rewrite_silu'].cases)} cases pass")
        picture = drawing.locator(".jp-OutputArea :is(img, svg)").first
        expect(picture).to_be_visible()
        assert picture.bounding_box()["height"] > 100
        assert tab.get_by_text("Jupyter news").count() == 0


def test_the_report_fits_a_phone_and_leads_to_a_students_notebook(tmp_path):
    with stub_engine():
        (path := tmp_path / FILE).write_text(worth(10))
        grade(path, course := new_course(tmp_path / "course"), "--student", "Doe, Jane #1")
    overflow = (
        "[...document.querySelectorAll('html, .wide')].some(e => e.scrollWidth > e.clientWidth)"
    )
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium())
        tab = browser.new_page(viewport={"width": 390, "height": 800})
        tab.goto((course.root / "report.html").as_uri())
        for link in ("Doe, Jane #1", "Read the notebook"):
            assert not tab.evaluate(overflow)
            tab.get_by_role("link", name=link).first.click()
        expect(tab.get_by_text("match_silu = 10")).to_be_visible()


def test_a_mark_given_in_formgrader_reaches_the_export(tmp_path):
    written = {QUESTION: f"{answer_marker(QUESTION)}\n\nA pass must never be wrong."}
    save(answers_only(LAB, **written), tmp_path / "in" / "s01" / FILE)
    grade(tmp_path / "in", course := new_course(tmp_path / "course"))
    with jupyterlab(course.root) as tab:
        tab.goto(f"formgrader/gradebook/{LAB.name}/{LAB.name}/")
        tab.get_by_role("link", name="Submission #1").click()
        expect(tab.get_by_text("A pass must never be wrong.")).to_be_visible()
        # Its fields are wired up only once the marks and the comments have come.
        tab.wait_for_function("window.formgrader?.grades?.loaded && formgrader.comments?.loaded")
        for field, text, saved in (
            (f"#{QUESTION}", "1.5", "**/api/grade/*"),
            (f"#{QUESTION}-comment", "And why?", "**/api/comment/*"),
        ):
            with tab.expect_response(saved) as response:
                tab.locator(field).fill(text)
                tab.locator(field).blur()
            assert response.value.ok
    run("compile-grader", "export", "--course", course.root)
    assert rows(course)["s01", LAB.name]["written_score"] == "1.5"
    assert "And why?" in page(course, "s01")
