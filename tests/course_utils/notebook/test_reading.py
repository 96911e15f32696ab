"""Notebook files as people save them, and files that are no notebooks."""

import contextlib
import gc
import json
import os
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import nbformat
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autograder.build.forms import as_text
from course_utils.errors import CourseError
from course_utils.harness.catalogue import all_labs
from course_utils.notebook.cells import parsed
from course_utils.notebook.notes import Note, NoteKind, Refused
from course_utils.notebook.reading import answer_marker, find_notebooks, read_notebook
from tests.support.notebooks import cell_of, handed_in, save

LAB = all_labs()["02_silu_pass"]
QUESTION = "why_passes_decline"
CLEAN = as_text(handed_in(LAB))


def read(tmp_path, content):
    path = tmp_path / "Übung (1).ipynb"
    path.write_bytes(content)
    return read_notebook(path)


def without_metadata():
    cells = json.loads(CLEAN)["cells"]
    bare = [{"cell_type": cell["cell_type"], "source": "".join(cell["source"])} for cell in cells]
    return json.dumps({"cells": bare}).encode()


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").replace('\\n"', '\\r\\n"').encode(),
        f"\ufeff{CLEAN}".encode("utf-16-be"),
        without_metadata(),
    ],
    ids=["byte-order mark", "UTF-16", "CRLF", "big-endian", "no metadata"],
)
def test_a_saved_variant_reads_as_the_clean_file(tmp_path, content):
    assert read(tmp_path, content) == read(tmp_path, CLEAN.encode())


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", NoteKind.NOT_JSON),
        (CLEAN[:5000].encode(), NoteKind.NOT_JSON),
        (CLEAN.encode("utf-32"), NoteKind.NOT_JSON),
        (b"\x89PNG\xff\xfe", NoteKind.NOT_JSON),
        (b"[" * 100_000, NoteKind.TOO_DEEP),
        (b'{"cells": [], "metadata": ' + b"[" * 100 + b"]" * 100 + b"}", NoteKind.TOO_DEEP),
        (json.dumps({"cells": [{}] * 2001}).encode(), NoteKind.OVER_LIMIT),
        (json.dumps({"cells": [{"source": "x" * 2_000_001}]}).encode(), NoteKind.OVER_LIMIT),
        (b"[1, 2]", NoteKind.NO_CELLS),
        (b'{"cells": [{"source": 3}]}', NoteKind.CELL_NOT_TEXT),
        (b'{"cells": [{"cell_type": "code", "source": "print(1)"}]}', NoteKind.NO_LAB),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_bad_input_gets_one_line_with_its_cause(tmp_path, content, cause):
    with pytest.raises(Refused) as error:
        read(tmp_path, content)
    assert [note.kind for note in error.value.notes] == [cause]
    assert "\n" not in str(error.value)
    assert "Übung (1).ipynb" in str(error.value)


def test_a_huge_file_or_a_pipe_is_refused_without_being_read(tmp_path):
    with (tmp_path / "huge.ipynb").open("wb") as file:
        file.truncate(10**11)
    with pytest.raises(CourseError, match=r"100,000 MB.*200"):
        read_notebook(tmp_path / "huge.ipynb")
    os.mkfifo(tmp_path / "pipe.ipynb")
    with pytest.raises(CourseError, match=r"pipe.ipynb.*regular"):
        read_notebook(tmp_path / "pipe.ipynb")


@pytest.mark.parametrize("output", ["{}", '{"output_type": "stream", "text": ["1", "2"]}'])
def test_many_small_outputs_take_memory_in_proportion(tmp_path, output):
    outputs = ",".join([output] * (500_000 // len(output)))
    cell = f'{{"cell_type": "code", "source": "match_silu = 0", "outputs": [{outputs}]}}'
    read(tmp_path, b'{"cells": [{"source": "match_silu = 0"}]}')  # which imports what it needs
    tracemalloc.start()
    try:
        assert read(tmp_path, f'{{"cells": [{cell}]}}'.encode()).lab is LAB
        assert tracemalloc.get_traced_memory()[1] < 8 * len(cell)
    finally:
        tracemalloc.stop()


json_values = st.recursive(
    st.none() | st.integers() | st.text() | st.sampled_from(["code", "def match_silu(n): 0"]),
    lambda inner: (
        st.lists(inner) | st.dictionaries(st.sampled_from(["cell_type", "source"]), inner)
    ),
    max_leaves=8,
)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(json_values)
def test_any_json_is_a_notebook_or_a_course_error(tmp_path_factory, cells):
    content = json.dumps({"cells": cells}).encode()
    with contextlib.suppress(CourseError):
        assert read(tmp_path_factory.getbasetemp(), content).lab is LAB


def test_an_answer_in_a_text_cell_is_code_unless_a_code_cell_has_one(tmp_path):
    notebook = handed_in(LAB)
    cell = cell_of(notebook, "match_silu")
    notebook.cells[notebook.cells.index(cell)] = nbformat.v4.new_markdown_cell(cell.source)
    notebook.cells.append(nbformat.v4.new_markdown_cell("def rewrite_silu(gm): old_attempt"))
    found = read_notebook(save(notebook, tmp_path / "a.ipynb"))
    assert found.answer_cell("match_silu").source == cell.source
    assert "old_attempt" not in found.answer_cell("rewrite_silu").source
    assert found.notes == [Note(NoteKind.TEXT_CELL_RUN, name="match_silu")]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (f"{answer_marker(QUESTION)}\n\nYOUR ANSWER HERE", ""),
        (f"{answer_marker(QUESTION)}\n\nYOUR ANSWER HERE\nBecause.", "Because."),
        ("Because.", None),
    ],
)
def test_a_written_answer_is_found_by_its_marker(tmp_path, source, expected):
    path = save(handed_in(LAB, **{QUESTION: source}), tmp_path / "a.ipynb")
    assert read_notebook(path).written_answer(QUESTION) == expected


@pytest.mark.parametrize(("offset", "expected"), [(1, "Because."), (-1, None)])
def test_a_written_answer_in_a_cell_of_its_own_is_not_a_blank(tmp_path, offset, expected):
    notebook = handed_in(LAB, solved=False)
    place = notebook.cells.index(cell_of(notebook, QUESTION)) + offset
    notebook.cells.insert(place, nbformat.v4.new_markdown_cell("Because."))
    assert read_notebook(save(notebook, tmp_path / "a.ipynb")).written_answer(QUESTION) == expected


def test_two_labs_in_one_file_get_a_note(tmp_path):
    notebook = handed_in(LAB)
    notebook.cells += handed_in(all_labs()["03_conv_bn"]).cells
    found = read(tmp_path, json.dumps(notebook).encode())
    assert found.notes == [Note(NoteKind.SECOND_LAB, lab=LAB.name)]


def test_checkpoints_and_resource_forks_are_not_work(tmp_path):
    for name in ("a.ipynb", "sub/B.IPYNB", ".ipynb_checkpoints/a.ipynb", "._a.ipynb", "notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert [path.name for path in find_notebooks(tmp_path)] == ["a.ipynb", "B.IPYNB"]


@pytest.mark.parametrize("name", ["work.ipynb-1.json", "work.IPYNB (2).txt", "work.ipynb.json"])
def test_a_notebook_is_found_under_the_name_that_a_browser_gives_it(tmp_path, name):
    for each in (name, "settings.json", "work.ipynb.pdf"):
        (tmp_path / each).touch()
    assert find_notebooks(tmp_path) == [tmp_path / name]


def test_cells_are_parsed_on_several_threads_at_once():
    """A collection in the middle of one tree lets another thread begin its own."""

    def let_others_run(phase, info):
        time.sleep(1e-5)

    def parse_from(depth):
        return parse_from(depth - 1) if depth else parsed("x = [(a, b), {c: [d]}]\n" * 400)

    thresholds = gc.get_threshold()
    gc.set_threshold(500, 10**6, 10**6)
    gc.callbacks.append(let_others_run)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert [len(tree.body) for tree in pool.map(parse_from, range(24))] == [400] * 24
    finally:
        gc.callbacks.remove(let_others_run)
        gc.set_threshold(*thresholds)
