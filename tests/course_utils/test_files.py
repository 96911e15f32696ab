"""Writing a file."""

import os
from pathlib import Path

from course_utils.files import write_atomically


def test_a_file_is_on_the_disk_before_its_name_is_and_then_so_is_each_new_name(
    tmp_path, monkeypatch
):
    steps, replace = [], Path.replace
    monkeypatch.setattr(os, "fsync", lambda file: steps.append(os.fstat(file).st_ino))
    monkeypatch.setattr(Path, "replace", lambda *paths: (steps.append("renamed"), replace(*paths)))
    write_atomically(path := tmp_path / "new" / "fact.json", "{}")
    file, folder, above = (each.stat().st_ino for each in (path, path.parent, tmp_path))
    assert steps == [file, "renamed", folder, above]
