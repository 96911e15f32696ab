"""`compile-course assemble`, and the compiler that it writes."""

import copy
import json
import runpy
import subprocess
import sys
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock, patch

import nbformat
import pytest
import torch
from nbformat.v4 import new_code_cell
from torch import nn

from course_utils.assembly import compiler
from course_utils.assembly.excerpts import excerpt_of, kept_apart
from course_utils.capstone.models import Example, greedy_tokens, small_llama
from course_utils.compiler.notices import NotCompiled, forget_what_was_said
from course_utils.graphs import compare
from course_utils.harness.catalogue import lab_named
from course_utils.labs.decoding import generate, with_weights_of
from course_utils.loops.backend import through_autograd
from course_utils.loops.libraries import empty_kernel_folder
from course_utils.models import GatedBlock, SmallCNN, TinyTransformer
from course_utils.notebook.reading import read_notebook
from solutions.decoding import cached_attention
from solutions.loop_codegen import generate_kernels
from solutions.tracer import tiny_compile
from tests.answers import answers_of
from tests.stored import STORED
from tests.support.commands import run
from tests.support.messages import mentions
from tests.support.notebooks import answers_only, handed_in, save

together = pytest.mark.xdist_group("assembly")


def with_cells(tmp_path, lab, above="", below="", **answers):
    notebook = answers_only(lab_named(lab), **answers)
    notebook.cells = [new_code_cell(above), *notebook.cells, new_code_cell(below)]
    return read_notebook(save(notebook, tmp_path / f"{lab}.ipynb"))


def names_of(*excerpts):
    names = {}
    for excerpt in excerpts:
        exec(excerpt.source, names)
    return names


def test_an_excerpt_has_the_helpers_and_no_experiment(tmp_path):
    above = """%matplotlib inline
import functools, os.path as unused
SIZES = {}; print(1 / 0)
SIZES["a"] = 2
SIZES.update(b=3)
experiment = 1 / 0
# Why it is cached.
@functools.cache
def helper(): return 0
"""
    below = (
        "SIZES = None\ndef helper(): return SIZES['a'] * SIZES['b'] * functools.reduce(max, [1])"
    )
    answer = "# Mine.\ndef offset_of(tensor, index):\n    return helper() + math.floor(0.5)"
    excerpt = excerpt_of(with_cells(tmp_path, "21", above, below, offset_of=answer), ["offset_of"])
    assert names_of(excerpt)["offset_of"](None, None) == 6
    assert {each.name for each in excerpt.imports} == {"functools", "math"}
    assert answer in excerpt.source


def test_an_excerpt_keeps_an_import_of_everything(tmp_path):
    answer = "def offset_of(): return basename('a/b')"
    notebook = with_cells(tmp_path, "21", "from os.path import *", offset_of=answer)
    assert names_of(excerpt_of(notebook, ["offset_of"]))["offset_of"]() == "b"


def test_two_labs_may_mean_different_things_by_one_name(tmp_path):
    first = with_cells(
        tmp_path,
        "02",
        "from math import ceil as near\ndef helper(): return 1",
        match_silu="def match_silu(node): return helper(), near(0.5)",
    )
    second = with_cells(
        tmp_path,
        "21",
        "from math import floor as near\ndef helper(): return 2\ndef compile(): return 3",
        offset_of="def offset_of(): return 'é helper', helper(), near(0.5), dict(helper=compile())",
    )
    both = {"02_a": excerpt_of(first, ["match_silu"]), "21_b": excerpt_of(second, ["offset_of"])}
    names = names_of(*kept_apart(both, {"compile": "ours"}).values())
    assert names["match_silu"](None) == (1, 1) and "compile" not in names
    assert names["offset_of"]() == ("é helper", 2, 0, {"helper": 3})


def assembled(folder, workers):
    with patch.object(compiler, "Workers") as made:
        made().__enter__.return_value = workers
        table = run("compile-course", "assemble", folder).stdout
    return table, runpy.run_path(str(folder / compiler.MODULE))


@pytest.fixture(scope="module")
def both(tmp_path_factory, workers):
    """From the solved notebooks, but with a cold solver's tracer and code generator.

    One folder lacks lab 22, and so gets lab 21's generator. Each notebook is checked only once.
    """
    check, verdicts, compilers = compiler._what_each_lacks, {}, {}

    def check_once(stages, notebook, workers):
        if notebook.lab.name not in verdicts:
            verdicts[notebook.lab.name] = check(stages, notebook, workers)
        return verdicts[notebook.lab.name]

    for kind, missing in {"loops": {"22_products"}, "full": set()}.items():
        folder = tmp_path_factory.mktemp(kind)
        for lab in map(lab_named, {stage.lab for stage in compiler.COMPONENTS} - missing):
            answers = answers_of(lab) if lab.name > "20" else []
            cold = {a.exercise: a.source for a in answers if a.name == "from the lesson alone"}
            save(handed_in(lab, **cold), folder / f"{lab.name}.ipynb")
        with patch.object(compiler, "_what_each_lacks", check_once):
            compilers[kind] = folder, *assembled(folder, workers)
    with empty_kernel_folder():
        yield compilers


@pytest.fixture(params=["loops", "full"])
def whole(both, request):
    return both[request.param]


@together
@pytest.mark.slow
def test_the_full_generator_takes_over_once_lab_22_is_finished(both):
    (_, without, loops), (_, table, full) = both["loops"], both["full"]
    assert table.count("yours") == len(compiler.COMPONENTS)
    others = [s for s in compiler.COMPONENTS if s.role not in ("products", "memory plan")]
    assert without.count("yours") == len(others) and mentions(without, "plan_memory", "waits")
    for names, expected in ((loops, "generate_kernels"), (full, "plan_memory")):
        watched = {name: Mock(wraps=names[name]) for name in ("generate_kernels", expected)}
        watched["generate_kernels"].__name__ = "generate_kernels"
        with patch.dict(names["backend"].__globals__, watched), torch.no_grad():
            names["compile"](GatedBlock())(torch.randn(2, 64))
        assert [name for name, answer in watched.items() if answer.called] == [expected]


@together
@pytest.mark.slow
def test_the_whole_compiler_needs_no_dynamo_no_inductor_and_no_solutions(whole):
    folder = whole[0]
    script = """
import sys
sys.modules.update(dict.fromkeys(["solutions", "autograder", "torch._inductor.compile_fx"]))
import torch, my_compiler
from course_utils.graphs import compare
from course_utils.loops.libraries import empty_kernel_folder
from course_utils.models import TinyTransformer
torch._dynamo.convert_frame._compile = None
inputs = [TinyTransformer(), torch.randint(256, (2, 20))]
with empty_kernel_folder() as kernels:
    fast = my_compiler.compile(lambda m, x: m(x))
    fast(*inputs)
    for_the_forward = len(list(kernels.iterdir()))
    print(compare(lambda m, x: m(x), fast, inputs))
    print(0 < for_the_forward < len(list(kernels.iterdir())))
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=folder, capture_output=True, text=True
    )
    assert done.stdout.split() == ["None", "True"], done.stderr  # the backward has kernels too


@together
@pytest.mark.slow
@pytest.mark.parametrize("front", ["own", "dynamo"])
@pytest.mark.parametrize(
    ("make", "shape", "dtype"),
    [(SmallCNN, (3, 8, 8), torch.float32), (GatedBlock, (64,), torch.bfloat16)],
)
def test_it_survives_new_sizes_and_modes(whole, front, make, shape, dtype):
    names, model = whole[2], make().to(dtype)
    call = lambda model, x: model(x)  # noqa: E731
    torch.compiler.reset()
    fast = (
        names["compile"](call) if front == "own" else torch.compile(call, backend=names["backend"])
    )
    for is_training, batch in [(True, 2), (True, 3), (False, 3)]:
        inputs = [copy.deepcopy(model).train(is_training), torch.randn(batch, *shape, dtype=dtype)]
        with torch.set_grad_enabled(is_training):
            assert compare(call, fast, inputs) is None


@together
@pytest.mark.slow
def test_with_freezing_it_follows_the_weights(whole):
    model, x = nn.Sequential(nn.Linear(256, 256), nn.SiLU()), torch.randn(2, 256)
    with torch.no_grad():
        fast = whole[2]["compile"](model, freezing=True)
        for _ in range(2):
            torch.testing.assert_close(fast(x), model(x))
            model[0].weight.neg_()


@together
@pytest.mark.slow
def test_it_decodes_in_three_pieces_what_transformers_writes(whole):
    pytest.importorskip("transformers")
    theirs, names = small_llama(layers=4), whole[2]["backend"].__globals__
    expected = greedy_tokens(theirs, Example("", theirs, torch.arange(10)[None]), count=5)
    model = with_weights_of(theirs.model, cached_attention)
    with patch.dict(names, through_autograd=(lowered := Mock(wraps=through_autograd))):
        fast = names["compile"](model, freezing=True, piecewise=True)
        assert generate(fast, expected[:5], 10) == expected
    assert lowered.call_count == 3


@together
@pytest.mark.slow
def test_verify_acquits_the_compiler_and_convicts_it_with_a_faulty_pass(both):
    names = both["full"][2]["backend"].__globals__

    def function(x):
        return x.tanh() * 3

    def faulty(gm):
        gm.graph.find_nodes(op="call_method", target="tanh")[0].target = "sin"
        return 1

    assert names["verify"](function, x := torch.randn(4, 8, dtype=torch.bfloat16)) is True
    with patch.dict(names, rewrite_silu=faulty):
        assert names["verify"](function, x) is False


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(STORED.glob("my_compiler-*")), ids=lambda path: path.stem)
def test_a_compiler_that_a_release_assembled_still_runs(path):
    names, model = runpy.run_path(str(path)), SmallCNN()
    call = lambda model, x: model(x)  # noqa: E731
    with empty_kernel_folder():
        for is_training in (True, False):
            with torch.set_grad_enabled(is_training):
                inputs = [model.train(is_training), torch.randn(2, 3, 8, 8)]
                assert compare(call, names["compile"](call), inputs) is None


@pytest.mark.slow
def test_unfinished_stages_are_pytorchs_and_an_edited_module_is_kept(tmp_path, workers):
    lab = lab_named("02")
    broken = "def safe_to_fuse(y, sigmoid, product):\n    return True"
    save(handed_in(lab, safe_to_fuse=broken), tmp_path / "mine.ipynb")
    save(handed_in(lab_named("20"), solved=False), tmp_path / "20_tracer.ipynb")
    table, names = assembled(tmp_path, workers)
    assert mentions(table, "rewrite_silu", "left out", "safe_to_fuse")
    assert mentions(table, "Dynamo", "not begun")
    assert "remove_dead_code" in names and "rewrite_silu" not in names
    model, tokens = TinyTransformer(), torch.randint(256, (1, 5))
    forget_what_was_said()
    with pytest.warns(NotCompiled, match="choose_cuts"):
        torch.testing.assert_close(names["compile"](model, piecewise=True)(tokens), model(tokens))

    module = tmp_path / compiler.MODULE
    module.write_text(edited := f"# Mine\n{module.read_text()}")
    assert mentions(
        run("compile-course", "assemble", tmp_path, status=2).stderr, module.name, "--output"
    )
    assert module.read_text() == edited


@pytest.mark.slow
def test_on_colab_the_open_notebook_is_assembled(tmp_path, workers, monkeypatch):
    notebook = json.loads(nbformat.writes(handed_in(lab_named("02"))))
    message = SimpleNamespace(
        blocking_request=lambda kind, **_: {"get_ipynb": {"ipynb": notebook}}[kind]
    )
    monkeypatch.setitem(sys.modules, "google.colab", SimpleNamespace())
    monkeypatch.setitem(sys.modules, "google.colab._message", message)
    with patch.object(compiler, "Workers") as made:
        made().__enter__.return_value = workers
        assert callable(compiler.assemble_and_import(tmp_path).rewrite_silu)


def test_a_folder_without_notebooks_is_refused(tmp_path):
    for folder in (tmp_path, tmp_path / "missing"):
        assert mentions(
            run("compile-course", "assemble", folder, status=2).stderr, folder.name, "notebooks"
        )


@pytest.mark.slow
@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.LeakyReLU()),
        lambda: nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.GELU(), nn.LogSoftmax(-1)),
        lambda: Recurrent(),
    ],
)
def test_the_code_generator_by_itself_in_each_mode(make, autocast, is_training):
    call = lambda model, x: model(x)  # noqa: E731
    fast = tiny_compile(call, partial(through_autograd, code_generator=generate_kernels))
    inputs = [make().train(is_training), torch.randn(3, 4, 4)]
    with (
        torch.autocast("cpu", enabled=autocast),
        torch.backends.mkldnn.flags(enabled=runs_in_eager(*inputs), allow_tf32=None),
        empty_kernel_folder(),
    ):
        assert compare(call, fast, inputs) is None


def runs_in_eager(model, x):
    """On some processors oneDNN has no LSTM for bfloat16, and eager does not fall back."""
    try:
        model(x)
    except RuntimeError:
        return False
    return True


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 4)

    def forward(self, x):
        return self.lstm(x)[0].tanh()
