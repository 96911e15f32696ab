"""Gather what Sphinx reads: the README as the front page, the docs, and the lessons."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nbformat.v4 import new_markdown_cell

from autograder.build.forms import as_text, for_colab, student_notebook, with_syllabus
from autograder.build.syllabus import syllabus
from autograder.shipping.packages import Files
from course_utils.files import PACKAGE
from course_utils.harness.catalogue import START, all_labs
from course_utils.harness.labs import Lab
from website.lessons import lesson_page
from website.pictures import take_pictures_out

CLONE = PACKAGE.parent
BRANCH = "gh-pages"  # the labs are kept there too, since Colab opens notebooks from a branch

_MANUAL = {
    "For students": ["students", "explain", "backend"],
    "For instructors": [
        "instructors",
        "own-course",
        "teaching",
        "grading",
        "formats",
        "../CHANGELOG",
    ],
    "For contributors": ["../CONTRIBUTING", "authors", "architecture", "measurements"],
}


@dataclass(frozen=True)
class Repository:
    name: str  # on GitHub, as OWNER/NAME

    @property
    def url(self) -> str:
        return f"https://github.com/{self.name}"

    @property
    def zip_url(self) -> str:
        return f"{self.url}/archive/HEAD.zip"

    def colab_url(self, path: str) -> str:
        return f"https://colab.research.google.com/github/{self.name}/blob/{BRANCH}/{path}"


def sources(labs: Sequence[Lab], repository: Repository | None, cache: Path) -> Files:
    """By their paths. Those under extra/ go into the site as they are."""
    files: Files = {
        path.relative_to(CLONE).as_posix(): path.read_bytes()
        for path in (
            *CLONE.glob("docs/**/*.*"),
            CLONE / "CHANGELOG.md",
            CLONE / "CONTRIBUTING.md",
            CLONE / "LICENSE",
        )
    }
    graded = [lab for lab in labs if lab.module != START]
    for lab in labs:
        page = with_syllabus(lesson_page(lab, cache), graded)
        page.cells.insert(1, new_markdown_cell(_ways_to_run(lab, repository)))
        files |= {f"extra/{path}": content for path, content in take_pictures_out(page).items()}
        files[f"notebooks/{lab.name}.ipynb"] = as_text(page)
        own = with_syllabus(student_notebook(lab), graded)
        own = for_colab(own, repository.zip_url) if repository else own
        files[f"extra/{_to_run(lab)}"] = as_text(own)
    files["index.md"] = _from_a_clone(_front_page(graded), repository) + _contents(labs, repository)
    for name in ("docs/students.md", "docs/instructors.md", "CONTRIBUTING.md"):
        files[name] = _from_a_clone((CLONE / name).read_text("utf-8"), repository)
    return files


def _to_run(lab: Lab) -> str:
    return f"run/{lab.name}.ipynb"


def _ways_to_run(lab: Lab, repository: Repository | None) -> str:
    ways = [
        f'<a href="{repository.colab_url(_to_run(lab))}">Open in Colab</a>' if repository else "",
        f'<a href="../{_to_run(lab)}" download>Download</a>',
        '<a href="../docs/students.html#install">Install</a>',
        "<span>The outputs on this page come from a solved copy.</span>",
    ]
    return f'<p class="ways-to-run">{" ".join(filter(None, ways))}</p>'


def _from_a_clone(page: str, repository: Repository | None) -> str:
    """The page's first commands are run in one."""
    if repository is None:
        return page
    clone = f"git clone {repository.url}.git\ncd {repository.name.partition('/')[2]}\n"
    return page.replace("```sh\n", f"```sh\n{clone}", 1)


def _front_page(labs: Sequence[Lab]) -> str:
    """Sphinx must see a picture as Markdown, to copy its file."""
    text = (CLONE / "README.md").read_text("utf-8")
    link = "notebooks/{}.ipynb"
    text = text.replace(syllabus(all_labs().values(), link), syllabus(labs, link))
    return re.sub(r'<img src="(.*?)".*?alt="(.*?)">', r"![\2](\1)", text)


def _contents(labs: Sequence[Lab], repository: Repository | None) -> str:
    parts = {"The labs": [f"notebooks/{lab.name}" for lab in labs]}
    parts |= {title: [f"docs/{page}" for page in pages] for title, pages in _MANUAL.items()}
    parts |= {"The source": [f"{repository.name} <{repository.url}>"]} if repository else {}
    tree = "\n```{{toctree}}\n:hidden:\n:caption: {}\n\n{}\n```\n"
    return "".join(tree.format(title, "\n".join(pages)) for title, pages in parts.items())
