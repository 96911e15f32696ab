"""Installable copies of the course: the students' bundle, and Gradescope's zip for each lab."""

import importlib.metadata
import io
import json
import shutil
import zipfile
from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path
from typing import Any

import nbformat
from jinja2 import Environment, PackageLoader, StrictUndefined

from autograder.build.forms import as_text, for_colab, student_notebook, with_syllabus
from autograder.build.record import expect_recorded
from autograder.build.reweighting import with_points
from autograder.store.settings import SETTINGS, Settings, read_settings
from course_utils import __version__
from course_utils.errors import CourseError
from course_utils.files import (
    INSTALLER,
    NOTEBOOKS,
    PACKAGES,
    START_NOTEBOOK,
    WITHHELD,
    write_atomically,
)
from course_utils.harness import own_labs
from course_utils.harness.catalogue import all_labs, is_own, start_lab
from course_utils.harness.labs import Lab
from course_utils.harness.points import IN_A_BUNDLE
from course_utils.notebook.releases import record_path
from course_utils.requirements import Requirement
from course_utils.torch_private.version import RELEASE

_MARK = ".student-bundle"
_PACKAGED = Path("course_utils/packaged_notebooks")

DISTRIBUTION = "torch-compile-course"
EXTRAS = {Requirement.TRITON: "kernels", Requirement.TRANSFORMERS: "models"}

Files = dict[str, str | bytes]

_TEMPLATES = Environment(
    loader=PackageLoader("autograder.shipping"),
    undefined=StrictUndefined,
    keep_trailing_newline=True,
    trim_blocks=True,
)
_TEMPLATES.filters["toml"] = json.dumps


def write_bundle(
    folder: Path, labs: Collection[Lab], settings: Settings | None = None, course_url: str = ""
) -> None:
    """Into a new or empty folder, or over an earlier bundle.

    Its notebooks for Colab fetch its course.zip from `course_url`, or else ask for that file.
    """
    if folder.exists() and not (folder / _MARK).exists():  # noqa: SIM102
        if not folder.is_dir() or any(folder.iterdir()):
            raise CourseError(f"{folder} exists, and is not a bundle. Name a new folder.")
    files = project_files(labs, with_answers=False, settings=settings)
    start = with_syllabus(student_notebook(start_lab()), labs)
    files[f"{_PACKAGED.as_posix()}/{START_NOTEBOOK}"] = as_text(start)
    record = record_path(start_lab().name)
    files[record_path(record.stem, _PACKAGED).as_posix()] = record.read_bytes()
    files["install.py"] = INSTALLER.read_bytes()
    files["README.md"] = render("README.md", labs=labs, extras=extras_for(labs), torch=RELEASE)
    files |= _for_colab(files, course_url)
    write_atomically(
        folder / _MARK, "compile-grader release may replace the files of this folder.\n"
    )
    for earlier in ("colab", "course_utils"):
        shutil.rmtree(folder / earlier, ignore_errors=True)
    for name, content in files.items():
        write_atomically(folder / name, content)


def write_autograder(course: Path, lab: Lab) -> Path:
    """It has the course's seed, limits, points and cases, so it gives the marks of `grade`."""
    settings = read_settings(course)
    needs = {"extras": extras_for([lab]), "compiler": Requirement.COMPILER in lab.requires}
    # It names no student, and no lab that the zip lacks.
    kept = settings.model_dump(include={"seed", "gradescope", *asdict(settings.limits)})
    kept |= {"format": 1, "labs": _chosen_points([lab], settings)}
    files: Files = {
        "setup.sh": render("setup.sh", torch=RELEASE, **needs),
        "run_autograder": render("run_autograder", lab=lab.name),
        SETTINGS: json.dumps(kept, indent=2),
    }
    ours = [] if is_own(lab.name) else [lab]
    files |= {f"package/{n}": text for n, text in project_files(ours, with_answers=True).items()}
    own_files = own_labs.files_in(course / own_labs.FOLDER, lab.name)
    files |= {f"{own_labs.FOLDER}/{name}": content for name, content in own_files.items()}
    write_atomically(path := course / "gradescope" / f"{lab.name}.zip", _zipped(files))
    return path


def render(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(f"{template}.jinja").render(**values)


def extras_for(labs: Collection[Lab]) -> list[str]:
    return [extra for need, extra in EXTRAS.items() if any(need in lab.requires for lab in labs)]


def project_files(
    labs: Collection[Lab], with_answers: bool, settings: Settings | None = None
) -> Files:
    """By their paths in the project. The notebooks are built afresh, so none holds any work."""
    packages = [package for package in PACKAGES if with_answers or package not in WITHHELD]
    others = {lab.module for lab in all_labs().values()} - {lab.module for lab in labs}
    files: Files = {
        path.relative_to(package.parent).as_posix(): path.read_bytes()
        for package in packages
        for path in sorted(package.rglob("*"))
        if _is_source(path)
        and not (path.parent.name in ("checks", "hidden", "questions") and path.stem in others)
    }
    for lab in labs:
        expect_recorded(lab, notebook := student_notebook(lab))
        notebook = with_points(notebook, lab, settings.points(lab)) if settings else notebook
        files[f"{_PACKAGED.as_posix()}/{lab.name}.ipynb"] = as_text(notebook)
        files[record_path(lab.name, _PACKAGED).as_posix()] = record_path(lab.name).read_bytes()
        # A course's questions on one of our labs are private, as its cases for that lab are.
        for part in (own_labs.Part.CHECKS, own_labs.Part.QUESTIONS) if is_own(lab.name) else ():
            if own := own_labs.modules(part).get(lab.module):
                files[f"course_utils/{part}/{lab.module}.py"] = own.read_bytes()
    if chosen := settings and _chosen_points(labs, settings):
        files[f"{_PACKAGED.as_posix()}/{IN_A_BUNDLE}"] = json.dumps(chosen, indent=1)
    installed = importlib.metadata.distribution(DISTRIBUTION)
    requirements = installed.requires or []
    dependencies = [line for line in requirements if "extra ==" not in line]
    if with_answers:  # to read course.json
        dependencies += [r for r in _of_extra(requirements, "instructor") if "pydantic" in r]
    files["LICENSE"] = installed.read_text("licenses/LICENSE") or ""
    files["pyproject.toml"] = render(
        "pyproject.toml",
        about=installed.metadata,
        packages=[package.name for package in packages],
        version=__version__,
        dependencies=dependencies,
        extras={extra: _of_extra(requirements, extra) for extra in EXTRAS.values()},
    )
    return files


def _for_colab(bundle: Files, course_url: str) -> Files:
    files: Files = {"colab/course.zip": _zipped(bundle)}
    for name in (name for name in bundle if name.endswith(".ipynb")):
        notebook = for_colab(nbformat.reads(str(bundle[name]), as_version=4), course_url)
        files[f"colab/{Path(name).name}"] = as_text(notebook)
    return files


def _zipped(files: Files) -> bytes:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, content in files.items():
            entry = zipfile.ZipInfo(name)
            mode = 0o100755 if name in ("setup.sh", "run_autograder") else 0o100644
            entry.external_attr = mode << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return packed.getvalue()


def _chosen_points(labs: Collection[Lab], settings: Settings) -> dict[str, Any]:
    wanted = {"points", "extra_credit"}
    return {
        lab.name: settings.of(lab.name).model_dump(include=wanted)
        for lab in labs
        if lab.name in settings.labs
    }


def _is_source(path: Path) -> bool:
    kinds = ".c", ".css", ".html", ".jinja", ".js", ".json", ".py", ".typed"
    return path.suffix in kinds and not path.is_relative_to(NOTEBOOKS)


def _of_extra(requirements: list[str], extra: str) -> list[str]:
    marker = f"extra == '{extra}'"
    own = (line.removesuffix(marker) for line in requirements if line.endswith(marker))
    return [line.removesuffix("; ").removesuffix(" and ") for line in own]
