"""A slip in course.json is named, with what was probably meant."""

import pytest

from autograder.store.settings import SETTINGS, read_settings
from course_utils import __version__
from course_utils.errors import CourseError
from tests.support.commands import run
from tests.support.courses import configure

PARIS = {"time_zone": "Europe/Paris"}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"memory_megabytes": "4 GB"}, ["memory_megabytes", "number"]),
        ({"case_seconds": 0}, ["case_seconds", "above 0"]),
        ({"case_second": 5}, ["case_second ", "mean case_seconds"]),
        ({"seed": None}, ["cannot be read", "seed"]),
        ({"labs": {"02_silu_pas": {}}}, ["02_silu_pas.", "mean 02_silu_pass"]),
        ({"labs": {"02": {"point": {}}}}, ["point ", "mean points"]),
        ({"labs": {"02": {"points": {"rewrite_sliu": 1}}}}, ["rewrite_sliu", "mean rewrite_silu?"]),
        ({"labs": {"02": {"extra_credit": ["match_sillu"]}}}, ["match_sillu", "mean match_silu?"]),
        ({"labs": {"02": {"points": {"merge_softmax": 1}}}}, ["no exercise of 02_silu_pass"]),
        ({"labs": {"02": {"points": {"match_silu": -1}}}}, ["match_silu", "greater than or equal"]),
        ({"labs": {"02": {"points": {"match_silu": True}}}}, ["match_silu", "valid number"]),
        ({"labs": {"02": {"points": {"match_silu": float("nan")}}}}, ["match_silu"]),
        ({"labs": {"02": {"extra_credit": "match_silu"}}}, ["extra_credit", "list"]),
        ({"labs": {"02": {}, "02_silu_pass": {}}}, ["02_silu_pass", "twice"]),
        ({"labs": {"02": 8}}, ["02_silu_pass", "object"]),
        ({"labs": {"02": {"due": "2027-02-05 23:59"}}}, ["due", "time zone"]),
        ({"labs": {"02": {"due": "2027-02-05"}}, **PARIS}, ["due", "a date and a time"]),
        ({"labs": {"02": {"due": "05/02/2027 12:00"}}, **PARIS}, ["due", "a date and a time"]),
        ({"labs": {"02": {"due": "2027-03-28 02:30"}}, **PARIS}, ["the clocks change"]),
        ({"labs": {"02": {"extensions": {"a": -1}}}}, ["extensions > a", "number of days"]),
        ({"time_zone": "Europe/Pariss"}, ["mean Europe/Paris"]),
        ({"late": {"percent_per_day": 10, "freedays": 2}}, ["mean free_days"]),
        ({"late": {"free_days": 2}}, ["percent_per_day", "required"]),
        ({"gradescope": {"visibility": "after_due"}}, ["after_due_date", "not 'after_due'"]),
    ],
)
def test_a_bad_setting_is_named(tmp_path, settings, words):
    configure(tmp_path, **settings)
    with pytest.raises(CourseError) as refusal:
        read_settings(tmp_path)
    assert [word for word in words if word not in str(refusal.value)] == []
    assert "\n" not in str(refusal.value)


def test_a_key_that_is_given_twice_is_refused(tmp_path):
    (tmp_path / SETTINGS).write_text('{"format": 1, "seed": 1, "labs": {}, "labs": {}}')
    with pytest.raises(CourseError, match=r"labs .*twice"):
        read_settings(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_it_reads_as_notepad_saves_it(tmp_path, encoding):
    text = '{"format": 1, "seed": 1,\r\n "labs": {"2": {"overrides": {"José": 3}}}}'
    (tmp_path / SETTINGS).write_text(text, encoding)
    assert read_settings(tmp_path).of("02_silu_pass").overrides == {"José": 3}


@pytest.mark.parametrize("command", ["compile-course", "compile-grader"])
def test_each_command_gives_its_version(command):
    assert run(command, "--version").stdout.split()[-1] == __version__
