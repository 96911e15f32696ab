"""The table of the labs, by track. Each lesson's first cell says where it belongs."""

import re
from collections import defaultdict
from collections.abc import Collection

from autograder.build.lessons import opening_of
from course_utils.harness.labs import Lab

PLACEHOLDER = "{{ syllabus }}"
TRACKS = [
    "Using the compiler",
    "Writing passes",
    "Kernels",
    "Serving",
    "A compiler of your own",
    "Your instructor's labs",
]


def syllabus(labs: Collection[Lab], link: str = "{}.ipynb") -> str:
    """As Markdown. `link` makes the address of a lab from its name."""
    rows = defaultdict(list)
    for lab in labs:
        text, facts = opening_of(lab)
        title = re.sub(r"^#+ (Lab \d+: )?", "", text.partition("\n")[0])
        name = f"[{lab.name[:2]} {title}]({link.format(lab.name)})"
        cells = name, *(facts.get(key, "") for key in ("builds", "hours", "after"))
        rows[facts.get("track", TRACKS[-1])].append(f"| {' | '.join(map(str, cells))} |")
    lines = ["| Lab | You build | Hours | After |", "|---|---|---|---|"]
    for track in dict.fromkeys([*(track for track in TRACKS if track in rows), *rows]):
        lines += [f"| **{track}** | | | |", *rows[track]]
    return "\n".join(lines)
