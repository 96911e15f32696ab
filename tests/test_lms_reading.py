"""Downloads' names, zip files and rosters."""

import csv
import io
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autograder.export.marks import match_students
from autograder.intake import archives
from autograder.intake.downloads import origin_of, stage
from autograder.intake.roster import read_roster
from autograder.results import Origin, Person
from course_utils.errors import CourseError
from tests.commands import refusal
from tests.downloads import canvas_gradebook, zipped

seeded = settings(derandomize=True, database=None, max_examples=100, deadline=None)


@pytest.mark.parametrize(
    ("name", "origin"),
    [
        ("doej_12_34_02_a-1.ipynb", Origin("canvas", "doej", "12", False, "34", "02_a-1.ipynb")),
        ("de_laj_LATE_12_34_5_6_a", Origin("canvas", "de_laj", "12", True, "34", "5_6_a")),
        ("王芳_late_12_34_a b", Origin("canvas", "王芳", "12", True, "34", "a b")),
        ("शर्मा_12_34_a", Origin("canvas", "शर्मा", "12", False, "34", "a")),
        ("doej_12_link.html", Origin("canvas", "doej", "12", file="link.html")),
        ("LATE_anon_12345_34_a", Origin("canvas", "anon_12345", "", True, "34", "a")),
        ("J Doe_7_assignsubmission_file", Origin("moodle", "J Doe", "7")),
        ("J Doe_7_assignsubmission_file_", Origin("moodle", "J Doe", "7")),
        ("jd_7_assignsubmission_file_1_2_a", Origin("moodle", "jd", "7", file="1_2_a")),
        ("02_silu_pass.ipynb", None),
        ("lab_02_03_final.ipynb", None),
    ],
)
def test_a_name_says_whose_the_file_is(name, origin):
    assert origin_of(name) == origin


@seeded
@given(
    st.from_regex(r"[a-zé王]{1,9}", fullmatch=True), st.booleans(), st.text("a1_- .(é", min_size=1)
)
def test_no_name_that_a_student_gives_a_file_changes_whose_it_is(name, late, file):
    found = origin_of(f"{name}{'_LATE' * late}_12_34_{file}")
    assert found == Origin("canvas", name, "12", late, "34", file)


def test_a_file_named_like_a_download_does_not_change_hands():
    assert origin_of("doej_12_34_x_56_assignsubmission_file_a.ipynb").id == "12"


@pytest.mark.parametrize("name", ["../out", "a/../../out", "/out", "..\\out", "C:/out"])
def test_a_zip_with_an_escaping_path_is_refused_whole(name, tmp_path):
    path = zipped(tmp_path / "in.zip", {"s/fine.ipynb": "{}", name: "x"})
    with pytest.raises(CourseError, match=r"in\.zip is refused: the path .* leads out of it"):
        archives.unpack(path, tmp_path / "deep" / "inside")
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("limit", "value", "cause"),
    [("MAX_GIGABYTES", 1e-6, "unpacks to"), ("MAX_FILES", 1, "holds 2 files, and the limit")],
)
def test_a_zip_past_a_limit_is_refused(limit, value, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(archives, limit, value)
    with pytest.raises(CourseError, match=cause):
        archives.unpack(zipped(tmp_path / "in.zip", {"a": "x" * 999, "b": "xx"}), tmp_path / "out")


def test_a_zip_of_links_and_unmarked_utf8_gives_plain_files(tmp_path):
    link = zipfile.ZipInfo("ZoXX/link")
    link.external_attr = 0o120777 << 16
    path = zipped(tmp_path / "in.zip", {link: "../../elsewhere"})
    path.write_bytes(path.read_bytes().replace(b"ZoXX", "Zoë".encode()))
    archives.unpack(path, tmp_path / "out")
    assert (tmp_path / "out" / "Zoë" / "link").read_text() == "../../elsewhere"


def test_a_name_that_is_too_long_here_is_shortened(tmp_path):
    archives.unpack(zipped(tmp_path / "in.zip", {f"a_1_2_{'王' * 99}.ipynb": ""}), tmp_path / "out")
    assert len(list(tmp_path.glob("out/a_1_2_王*.ipynb"))) == 1


def test_a_layout_is_not_guessed_from_too_little(tmp_path):
    files = {"class/ann/a.ipynb": "", "class/bob/a.ipynb": ""}
    with pytest.raises(CourseError, match="class in the zip may be a student or a class"):
        stage(zipped(tmp_path / "late.zip", files), tmp_path, {}, None)
    (folder := tmp_path / "late" / "class").joinpath("notes_2026_10_15.txt").touch()
    assert stage(folder, tmp_path / "scratch", {}, None).folder == folder


def test_bad_downloads_are_refused_before_a_course_is_made(tmp_path):
    def cause(given, *options):
        return refusal("compile-grader", "grade", given, "--course", tmp_path / "course", *options)

    path = zipped(tmp_path / "in.zip", {"notes.txt": "x"})
    assert f"{path} has no submissions" in cause(path)
    path.write_bytes(path.read_bytes()[:-9])
    assert "cannot be unpacked: File is not a zip file" in cause(path)
    assert not (tmp_path / "course").exists()


def test_one_notebook_is_filed_under_its_student(tmp_path):
    def students(name, student=None):
        (path := tmp_path / name).touch()
        scratch = tmp_path / f"{name} {student!s:.3}".replace("/", "")
        return [folder.name for folder in stage(path, scratch, {}, student).folder.iterdir()]

    assert students("mine.ipynb") == ["mine"]
    assert students("mine.ipynb", "s01") == ["s01"]
    assert students("doej_12_34_a.ipynb") == ["doej_12"]
    with pytest.raises(CourseError, match="cannot be a student's id"):
        students("mine.ipynb", "../s01")
    with pytest.raises(CourseError, match=r"not a folder, a \.zip file or a notebook"):
        students("mine.pdf")


def test_canvas_s_own_rows_are_no_students(tmp_path):
    (path := tmp_path / "r.csv").write_text(canvas_gradebook([("Doe, J", 12)]))
    assert read_roster(path) == [Person("Doe, J", ("u12", "S12"), canvas_id="12")]


@seeded
@given(
    separator=st.sampled_from(",;\t"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    above=st.sampled_from([[], [["Class list"], []], [["sep=;"]]]),
    spelt=st.sampled_from([str, str.upper, " {} ".format]),
    padding=st.integers(0, 2),
)
def test_a_roster_reads_the_same_however_it_was_saved(
    tmp_path_factory, separator, encoding, newline, quoting, above, spelt, padding
):
    header = list(map(spelt, ["Identifier", "Full name", "Email address", "Grade"]))
    people = [["Participant 7", "Zoë; O'Neil, Jr", "z@example.org", "1,5"], [], ["Participante8"]]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator=newline, quoting=quoting)
    writer.writerows(row + [""] * padding for row in (*above, header, *people))
    (path := tmp_path_factory.getbasetemp() / "r.csv").write_bytes(text.getvalue().encode(encoding))
    first = Person("Zoë; O'Neil, Jr", ("z@example.org",), moodle_id="7")
    assert read_roster(path) == [first, Person("", moodle_id="8")]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "no row names a column"),
        (b"a,b\n1,2", "no row names a column"),
        (b"Name,Email\n", "lists no students"),
        (b"PK\x03\x04", "Save it as CSV"),
        (b"Name,Email\nDoe, J,j@example.org", "line 2 has more cells"),
        (b"Student,ID,Section\nJ,1.23457E+11,A", r"line 2 has '1.23457E\+11' where an id"),
    ],
)
def test_a_bad_roster_is_explained(content, cause, tmp_path):
    (path := tmp_path / "r.csv").write_bytes(content)
    with pytest.raises(CourseError, match=cause):
        read_roster(path)


def test_doubtful_matches_get_no_id():
    roster = [Person("A One", ("a@example.org",), "1"), Person("B Two", moodle_id="2")]
    origins = {
        "A": None,
        "onea_1": Origin("canvas", "onea", "1"),
        "Team Red_2": Origin("moodle", "Team Red", "2"),
        "anon_x": Origin("canvas", "anon_x"),
        "nobody": None,
    }
    for match in match_students(origins, roster).values():
        assert match.problem and not (match.canvas_id or match.moodle_id)
    assert match_students({"one, a": None}, roster)["one, a"].canvas_id == "1"
