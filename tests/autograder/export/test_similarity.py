"""Copies are found through their disguises. Independent work is not flagged."""

import pytest

from autograder.export.comparing import matches_in
from autograder.export.fingerprints import of_code
from autograder.export.similarity import CODE, REFERENCE, alike
from course_utils.harness.catalogue import all_labs
from course_utils.notebook.references import code_reference, written_reference
from course_utils.notebook.releases import lab_cells
from tests.answers import answers_of
from tests.support.disguises import disguised, with_temporaries
from tests.support.hard_submissions import LAB

QUESTION = next(iter(LAB.questions))
OWN_WORDS = (
    "If the pass gives up, we only lose some time, but if it fires by mistake the numbers are off "
    "and nobody is told about it. Without mutation I could delete my loop over the nodes in "
    "between, though integer inputs would still have to be turned away."
)


def independent(lab, name):
    """The right answers that were written anew, and not made by editing the reference."""
    own = (answer for answer in answers_of(lab) if answer.exercise == name and not answer.fails)
    return [answer.source for answer in own if isinstance(answer.change, str)]


def authors(versions):
    return {author for version in versions for author in version.authors}


def sets_in(answers, given=frozenset()):
    return [authors(versions) for versions in alike(answers, CODE, given)]


def matched(task, **texts):
    found = matches_in(LAB, {student: {task: text} for student, text in texts.items()})
    return [authors(match.versions) for match in found]


@pytest.mark.slow
def test_disguised_copies_of_long_answers_are_found_and_independent_answers_never():
    found, accused, independents = [], [], 0
    for lab in all_labs().values():
        cells = (cell.source for cell in lab_cells(lab.name) if cell.is_code)
        given = {each for source in cells for each in of_code(source).places}
        for name in (name for name, each in lab.exercises.items() if not each.has_one_form):
            honest = {f"honest {n}": code for n, code in enumerate(independent(lab, name))}
            codes = {REFERENCE: code_reference(lab.module, name).source, **honest}
            independents += len(honest)
            if sets_in(codes, given):
                accused.append(name)
                continue  # a copy of one of the two is like both
            copies = {f"copy of {a}": with_temporaries(disguised(c)) for a, c in codes.items()}
            sets = sets_in(codes | copies, given)
            assert all(each in [{a, f"copy of {a}"} for a in codes] for each in sets)
            for author, code in codes.items():
                is_long = len(of_code(code).places.keys() - given) >= CODE.enough
                found.append((is_long, {author, f"copy of {author}"} in sets))
    long = [is_found for is_long, is_found in found if is_long]
    print(f"Of {len(found)} copies {len(long)} are long enough, and {sum(long)} are found.")
    print(f"Of {independents} independent answers, {len(accused)} are flagged.")
    assert accused == []
    assert sum(long) >= max(0.97 * len(long), 237)


@pytest.mark.parametrize(
    "body",
    [
        "s = y.shape\n a = f(s, 1)\n return a + g(s, y.dtype)",
        "t = f(y.shape, 1)\n u = t\n t = g(y.shape, y.dtype)\n return u + t",
        "b: int = g(y.shape, y.dtype)\n a = f(y.shape, 1)\n a += b\n return a",
        "return f(s := y.shape, 1) + g(s, y.dtype)",
    ],
)
def test_temporaries_change_no_fingerprint(body):
    plain = of_code("def f1(x):\n return f(x.shape, 1) + g(x.shape, x.dtype)").places.keys()
    assert plain == of_code(f"def f2(y):\n {body}").places.keys() != set()


def test_code_that_doubles_with_each_line_or_is_too_deep_or_broken_does_no_harm():
    assert len(of_code("def f(x):\n" + " x = x + x\n" * 3000 + " return x").places) < 50
    for source in ("x = " + "1 + " * 900 + "1", "def f(:", f"x = 0x{'f' * 5000}"):
        assert not of_code(source).places


@pytest.mark.parametrize(("copiers", "others"), [(2, 0), (6, 0), (6, 30), (40, 30)])
def test_any_number_of_copies_is_one_set(copiers, others):
    source = code_reference("conv_bn", "fold_modules").source
    copies = {f"copier {n}": f"{disguised(source)}\nmine_{n}({n})" for n in range(copiers)}
    rest = {f"other {n}": own_code(n) for n in range(others)}
    assert sets_in(copies | rest) == [set(copies)]
    assert sets_in(dict.fromkeys(copies, source) | rest) == [set(copies)]


def own_code(student, lines=20):
    return "\n".join(f"step(x.part_{n}, {n}, of_{student})" for n in range(lines))


def test_what_many_unlike_answers_have_in_common_is_no_evidence():
    usual = own_code("usual", lines=40)
    pair = {name: f"{usual}\n{own_code(name, lines=1)}" for name in "ab"}
    assert sets_in(pair) == [{"a", "b"}]
    rest = {f"other {n}": f"{usual}\n{own_code(n)}" for n in range(10)}
    assert sets_in(rest | pair) == []


def test_what_the_notebook_handed_out_is_no_copy():
    cells = lab_cells(LAB.name)
    code = max(
        (cell.source for cell in cells if cell.is_code), key=lambda s: len(of_code(s).places)
    )
    assert sets_in({"a": code, "b": code}) and not matched("match_silu", a=code, b=code)
    prose = max((cell.source for cell in cells if not cell.is_code), key=len)
    assert not matched(QUESTION, a=prose, b=prose)


def test_written_answers_are_compared_with_each_other_and_with_the_model():
    model = written_reference(LAB.module, QUESTION)
    reworded = " ".join("so" if n % 8 == 0 else word for n, word in enumerate(model.split()))
    short = "A wrong rewrite is worse than a slow program."
    texts = {"a": reworded, "b": OWN_WORDS, "c": f"I think: {OWN_WORDS.upper()}"}
    assert matched(QUESTION, **texts, d=short, e=short) == [{REFERENCE, "a"}, {"b", "c"}]


def test_only_the_shared_lines_are_marked():
    shared, mine = own_code("both", lines=40), own_code("a", lines=5)
    [[first, _]] = alike({"a": f"{shared}\n{mine}", "b": shared}, CODE, set())
    assert first.runs == [(f"{shared}\n", True), (mine, False)]
