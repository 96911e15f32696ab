"""What holds for every lab's questions. Every lab inherits these tests."""

import random
from itertools import islice

import pytest

from course_utils.harness.catalogue import all_labs
from course_utils.tutor.asking import kinds_of, questions_of

LABS = all_labs().values()
WIDTH, LINES = 88, 22  # of a listing that fits a printed page with room to work


@pytest.mark.parametrize("lab", LABS, ids=lambda lab: lab.name)
def test_a_lab_has_questions(lab):
    assert len(kinds_of(lab.module)) >= (3 if lab.name < "09" else 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lab", "kind"),
    [
        pytest.param(lab, kind, id=f"{lab.name}-{kind.name}")
        for lab in LABS
        for kind in kinds_of(lab.module)
    ],
)
def test_a_kind_fits_a_page_varies_its_answer_and_follows_its_seed(lab, kind):
    drawn = []
    for question in islice(questions_of(lab, kind, random.Random(0)), 20):
        drawn.append(question)
        lines = question.program.splitlines()
        assert len(lines) <= LINES and max(map(len, lines)) <= WIDTH
        assert question.text and question.answer and 0 < len(question.why) <= 400
        if len({each.key for each in drawn}) == 3:
            break
    else:
        pytest.fail(f"It has only the answers { ({each.key for each in drawn}) }.")
    assert next(questions_of(lab, kind, random.Random(0))) == drawn[0]
    assert 1 <= kind.minutes <= 6
