"""Papers for a large class: `python -m benchmarks.exam`."""

import tempfile
import time
from collections import Counter
from itertools import pairwise
from pathlib import Path

from bs4 import BeautifulSoup

from tests.support.commands import run
from tests.support.courses import export, new_course

STUDENTS, LABS, MINUTES = 300, range(1, 9), 60


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        course, roster, out = new_course(Path(name, "c")), Path(name, "r.csv"), Path(name, "exam")
        roster.write_text("\n".join(["Username", *(f"s{n}" for n in range(STUDENTS))]))
        export(course, "--roster", roster)
        options = "--course", course.root, "--minutes", MINUTES, *(f"--lab={n}" for n in LABS)
        start = time.perf_counter()
        run("compile-grader", "exam", out, *options, new_process=True)
        print(f"{STUDENTS} papers take {time.perf_counter() - start:.0f} s.")
        page = BeautifulSoup((out / "keys" / "all.html").read_bytes(), "html.parser")
    papers = [[key.text for key in paper.select(".key")] for paper in page("article")]
    questions = list(zip(*papers, strict=True))
    same = sum(one == other for keys in questions for one, other in pairwise(keys))
    print(f"Each has {len(questions)} questions. Neighbours share {same} answers.")
    guessed = [max(Counter(keys).values()) / STUDENTS for keys in questions]
    chance = [1 / len(set(keys)) for keys in questions]
    best, blind = (sum(shares) / len(questions) for shares in (guessed, chance))
    print(f"The best constant guesses get {best:.0%} right, and chance gets {blind:.0%}.")


if __name__ == "__main__":
    main()
