"""Downloads' names, zip files and rosters."""

import csv
import io
import zipfile
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autograder.intake import archives
from autograder.intake.downloads import Context, stage
from autograder.intake.lms_names import has_lms_name, read_names
from autograder.intake.roster import Listing, read_roster
from autograder.results import Origin
from course_utils.errors import CourseError
from tests.stored import STORED
from tests.support.commands import refusal
from tests.support.downloads import canvas_gradebook, unzipped, zipped
from tests.support.messages import mentions

seeded = settings(derandomize=True, database=None, max_examples=100, deadline=None)


def origin_of(name, *others):
    paths = [Path(each) for each in (name, *others)]
    return read_names(paths)[paths[0]] if has_lms_name(paths[0]) else None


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
        ("d_12_34_12_moe_fusions", Origin("canvas", "d", "12", False, "34", "12_moe_fusions")),
        ("t_3_12_34_12_moe_fusions", Origin("canvas", "t_3", "12", False, "34", "12_moe_fusions")),
        ("t_3_LATE_12_34_a", Origin("canvas", "t_3", "12", True, "34", "a")),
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
    found = origin_of(f"{name}{'_LATE' * late}_12_34_{file}", "another_15_31_a")
    assert found == Origin("canvas", name, "12", late, "34", file)


@pytest.mark.parametrize(
    "time",
    [
        *("Oct 1, 2026 203 PM", "Oct 1, 2026 0203 PM", "Oct 1, 2026 2_03\u202fPM"),
        *("October 1, 2026 2:03 p.m.", "1 October, 2026 1403", "2026-10-01 1403"),
    ],
)
def test_brightspaces_time_reads_the_same_in_each_form(time):
    assert origin_of(f"1-7 - A - B - {time} - 2026.ipynb").time == "2026-10-01T14:03:00"


def test_a_file_named_like_a_download_does_not_change_hands():
    assert origin_of("doej_12_34_x_56_assignsubmission_file_a.ipynb").id == "12"


@pytest.mark.parametrize("name", ["../out", "a/../../out", "/out", "..\\out", "C:/out"])
def test_a_zip_with_an_escaping_path_is_refused_whole(name, tmp_path):
    path = zipped(tmp_path / "in.zip", {"s/fine.ipynb": "{}", name: "x"})
    with pytest.raises(CourseError, match=r"in\.zip.*refused.*path"):
        archives.unpack(path, tmp_path / "deep" / "inside")
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("limit", "value", "cause"),
    [("MAX_GIGABYTES", 1e-6, "unpacks to"), ("MAX_FILES", 1, "2 files.*limit")],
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
    with pytest.raises(CourseError, match=r"class .*zip.* student"):
        stage(zipped(tmp_path / "late.zip", files), tmp_path, Context())
    (folder := tmp_path / "unpacked" / "late" / "class").joinpath("notes_2026_10_15.txt").touch()
    assert [each.student for each in stage(folder, tmp_path, Context()).hand_ins] == ["ann", "bob"]


def test_bad_downloads_are_refused_before_a_course_is_made(tmp_path):
    def cause(given, *options):
        return refusal("compile-grader", "grade", given, "--course", tmp_path / "course", *options)

    path = zipped(tmp_path / "in.zip", {"notes.txt": "x"})
    assert f"{path} has no submissions" in cause(path)
    path.write_bytes(path.read_bytes()[:-9])
    assert mentions(cause(path), "unpacked", "not a zip")
    assert not (tmp_path / "course").exists()


def test_one_notebook_is_filed_under_its_student(tmp_path):
    def students(name, student=None):
        (path := tmp_path / name).touch()
        scratch = tmp_path / f"{name} {student!s:.3}".replace("/", "")
        return [each.student for each in stage(path, scratch, Context(), student).hand_ins]

    assert students("mine.ipynb") == ["mine"]
    assert students("mine.ipynb", "s01") == ["s01"]
    assert students("doej_12_34_a.ipynb") == ["doej_12"]
    with pytest.raises(CourseError, match=r"s01.* id"):
        students("mine.ipynb", "../s01")
    with pytest.raises(CourseError, match=r"mine\.pdf.*notebook"):
        students("mine.pdf")


def test_canvas_s_own_rows_are_no_students(tmp_path):
    (path := tmp_path / "r.csv").write_text(canvas_gradebook([("Doe, J", 12)]))
    assert list(read_roster(path).rows) == [Listing("Doe, J", ("u12", "S12"), canvas_id="12")]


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
    first = Listing("Zoë; O'Neil, Jr", ("z@example.org",), moodle_id="7")
    assert list(read_roster(path).rows) == [first, Listing("", moodle_id="8")]


WESTERN = "Peña, Ana", "Ibáñez, Raúl", "Kjær, Søren", "Rossi, Niccolò", "Cantù, Luca", "Simões, Rui"


@pytest.mark.parametrize(
    ("code_page", "names"),
    [
        ("cp1250", ["Dvořák, Jiří", "Černý, Tomáš"]),
        ("cp1250", ["Wójcik, Łukasz", "Dąbrowski, Michał"]),
        ("cp1251", ["Иванова, Мария", "Петров, Сергей"]),
        ("cp1252", ["Muñoz, Iñigo", "Lefèvre, Hélène"]),
        ("cp1252", ["Müller, Jürgen", "Åberg, Björn"]),
        *(("cp1252", [name]) for name in WESTERN),
    ],
)
def test_names_in_an_old_code_page_are_not_garbled(code_page, names, tmp_path):
    names = [*names, *(f"Student, No. {number}" for number in range(30))]
    text = canvas_gradebook([(name, number) for number, name in enumerate(names, start=1)])
    (path := tmp_path / "r.csv").write_bytes(text.encode(code_page))
    assert [person.name for person in read_roster(path).rows] == names


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "column.*Email"),
        (b"a,b\n1,2", "column.*Email"),
        (b"Name,Email\n", "lists no students"),
        (b"PK\x03\x04", "workbook.*CSV"),
        (b"Name,Email\nDoe, J,j@example.org", "line 2.*cells"),
        (b"Student,ID,Section\nJ,1.23457E+11,A", r"line 2.*1.23457E\+11.* id"),
    ],
)
def test_a_bad_roster_is_explained(content, cause, tmp_path):
    (path := tmp_path / "r.csv").write_bytes(content)
    with pytest.raises(CourseError, match=cause):
        read_roster(path)


@pytest.mark.parametrize(
    "header", ["Nachname;Vorname;E-Mail", "Name;Vorname;E-Mail", "Nom;Prénom;Email"]
)
def test_a_roster_has_its_names_under_other_languages_titles(header, tmp_path):
    (path := tmp_path / "r.csv").write_text(f"{header}\nDoe;Jane;j@example.org", "utf-8")
    assert list(read_roster(path).rows) == [Listing("Jane Doe", ("j@example.org",))]


def test_a_roster_whose_names_are_not_found_says_so(term):
    assert "Sukunimi or Etunimi" in term.export(roster="Sukunimi,Etunimi,Email\nD,J,j@x").stderr


def test_a_workbook_lists_the_students_of_every_tab_or_says_what_is_wrong_with_it(tmp_path):
    book = openpyxl.Workbook()
    for tab, rows in {
        "A": ["Name", "Ann Lee"],
        "Notes": ["Room 4"],
        "B": ["Name", "Bo Ek"],
    }.items():
        sheet = book.create_sheet(tab)
        for row in rows:
            sheet.append([row])
    book.save(path := tmp_path / "r.xlsx")
    assert [row.name for row in read_roster(path).rows] == ["Ann Lee", "Bo Ek"]
    parts = unzipped(path)
    parts["xl/styles.xml"] = parts["xl/styles.xml"].replace("</fills>", "<fill/></fills>")
    assert [row.name for row in read_roster(zipped(path, parts)).rows] == ["Ann Lee", "Bo Ek"]
    del parts["xl/workbook.xml"]
    with pytest.raises(CourseError, match=r"workbook.*CSV"):
        read_roster(zipped(path, parts))


def test_an_old_workbook_is_read_and_its_ids_stay_whole_numbers():
    rows = read_roster(STORED / "roster.xls").rows
    assert list(rows) == [Listing("Muñoz, Iñigo", canvas_id="123456789012")]
