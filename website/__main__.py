"""`python -m website DIR` builds the site, and then checks it for answers and broken links."""

import shutil
import tempfile
from pathlib import Path
from typing import Annotated

import typer
from sphinx.cmd.build import build_main

from autograder.shipping.leaks import leaks
from course_utils.commands.app import App
from course_utils.errors import CourseError
from course_utils.files import write_atomically
from course_utils.harness.catalogue import HIDDEN, all_labs, lab_named, start_lab
from website.links import broken_links
from website.sources import Repository, sources

app = App("Build the course's site.")


@app.command()
def build(
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    repository: Annotated[
        str | None,
        typer.Option(metavar="OWNER/NAME", help="On GitHub, for links to it and to Colab."),
    ] = None,
    lab: Annotated[
        list[str] | None, typer.Option(help="Only this lab, by name or number. May be repeated.")
    ] = None,
    labs: Annotated[bool, typer.Option(help="--no-labs runs only the start notebook.")] = True,
) -> None:
    """Write the site to DIR. The solved notebooks that it runs are kept beside that."""
    if folder.exists() and any(folder.iterdir()) and not (folder / "searchindex.js").exists():
        raise CourseError(f"{folder} exists, and is not a site. Name a new folder.")
    names = {lab_named(name).name for name in lab or (all_labs() if labs else ())}
    chosen = [start_lab(), *(each for each in all_labs(HIDDEN).values() if each.name in names)]
    cache = folder.with_name(f"{folder.name}-solved")
    files = sources(chosen, Repository(repository) if repository else None, cache)
    if leaked := [leak for each in chosen for leak in leaks(each, files)]:
        raise CourseError(" ".join(leaked))
    shutil.rmtree(folder, ignore_errors=True)
    with tempfile.TemporaryDirectory() as name:
        source, built = Path(name, "source"), Path(name, "out", "html")
        for path, content in files.items():
            write_atomically(source / path, content)
        options = "--quiet", "--fail-on-warning", "--conf-dir", Path(__file__).parent
        if build_main([*map(str, (*options, "--doctree-dir", f"{name}/trees", source, built))]):
            raise CourseError("Sphinx found the faults above.")
        for part in (built, source / "extra"):
            shutil.copytree(part, folder, dirs_exist_ok=True)
    if broken := list(broken_links(folder)):
        raise CourseError(f"These links are broken: {', '.join(broken)}")
    typer.echo(f"Open {folder / 'index.html'}.")


if __name__ == "__main__":
    app()
