"""`explain`: what it finds out with each kind of backend, and its page in a browser."""

import copy
import inspect
from functools import partial

import pytest
import torch
from playwright.sync_api import expect, sync_playwright
from torch import nn

from course_utils import explain
from course_utils.errors import CourseError
from course_utils.explainer import observing
from course_utils.loops.backend import through_autograd
from course_utils.torch_private.inductor import without_vectors
from solutions import CompilerBackend
from solutions.loop_codegen import generate_kernels
from tests.support.browser import find_chromium
from tests.support.messages import mentions

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("explain")]

ROWS, WIDTH, BLOCKS = 8, 32, 3
BACKENDS = {
    "reference": CompilerBackend,
    "lab 21": lambda: partial(through_autograd, code_generator=generate_kernels),
    "inductor": lambda: "inductor",
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x):
        h = self.linear(x)
        h = h.tanh() * 2  # </code><script>document.title = "ran"</script> {{ 7 * 7 }}
        return h.kthvalue(1, keepdim=True).values + x


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(Block() for _ in range(BLOCKS)))

    def forward(self, x):
        x = self.blocks(x)
        return x.tolist()[0] if x.isnan().any() else x


def line_of(owner, text):
    lines, start = inspect.getsourcelines(owner)
    return start + next(number for number, line in enumerate(lines) if text in line)


def kernels_of(explanation, text):
    line = line_of(Block, text)
    return [k for k in explanation.kernels if any(op.site.line == line for op in k.launch.ops)]


@pytest.fixture(scope="module", autouse=True)
def quickly():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(observing, "SECONDS", 0)
        patch.setattr(observing, "reading_speed", lambda floats: 1e10)
        patch.setattr(observing, "product_speed", lambda: 1e11)
        yield


@pytest.fixture(scope="module")
def explained():
    made = {}

    def get(name):
        if name not in made:
            more = [torch.randn(ROWS + 1, WIDTH)] * (name == "reference")
            with without_vectors():
                x, backend = torch.randn(ROWS, WIDTH), BACKENDS[name]()
                made[name] = explain(Model(), x, backend=backend, more_inputs=more)
        return made[name]

    return get


@pytest.mark.parametrize("name", BACKENDS)
def test_a_line_leads_to_its_kernel_and_a_repeated_block_shows_once(explained, name):
    page, matrix = explained(name), 4 * ROWS * WIDTH
    (product,), (loop,) = kernels_of(page, "self.linear(x)"), kernels_of(page, "tanh")
    assert product.calls == loop.calls == BLOCKS and product.seconds > 0
    assert product.launch.is_a_product and product.launch.bytes == 2 * matrix + 4 * WIDTH**2
    assert {"aten.tanh", "aten.mul"} <= {op.name for op in loop.launch.ops}
    assert "tan" in loop.launch.code and "for" in loop.launch.code and not loop.launch.why_left
    assert (product is loop) == (name == "reference")  # as its epilogue
    operations = sum(kernel.launch.operations for kernel in {product, loop})
    assert operations == 2 * ROWS * WIDTH**2 + 2 * ROWS * WIDTH
    (left,) = [kernel for kernel in page.kernels if kernel.launch.name == "aten.kthvalue"]
    assert left.launch.why_left and left.site.line == line_of(Block, "kthvalue")
    assert [each.site.line for each in page.facts.breaks] == [line_of(Model, "isnan")]
    assert page.facts.difference < 1e-5 and len(page.advice) == 3
    assert max(block.bytes for block in page.facts.blocks) == matrix


def test_it_tells_of_recompilations_passes_and_stages(explained):
    facts = explained("reference").facts
    assert {each.inputs for each in facts.recompilations} == {2}
    assert mentions(facts.recompilations[0].reason, "x", ROWS, ROWS + 1)
    erased = facts.changes["generate_kernels"].erased
    assert sum(count for op, count in erased.items() if op.name == "aten.tanh") == BLOCKS
    assert {observing.CAPTURING, "generate_kernels", "The C compiler"} <= facts.stages.keys()


def test_the_arena_is_the_one_that_the_kernels_use():
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(5)))
    page = explain(model, torch.randn(ROWS, WIDTH), backend=CompilerBackend(freezing=True))
    placed = [block for block in page.facts.blocks if block.offset is not None]
    assert len(placed) == 4 and {block.offset for block in placed} == {0, 4 * ROWS * WIDTH}
    assert not page.facts.could_freeze and "<rect" in page.html


def test_it_changes_nothing_of_the_callers():
    def step(model, x):
        return model(x.add_(torch.rand_like(x)))

    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), torch.ones(3, 4)
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    page = explain(step, model, x, backend="eager")
    torch.testing.assert_close((model.state_dict(), x), (before, torch.ones(3, 4)), rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state) and page.facts.difference == 0
    assert not page.kernels and "rand_like" in page.html


def test_wrong_results_and_giving_up_come_first():
    class Counting(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x + len(str(self.calls))

    with torch._dynamo.config.patch(recompile_limit=2):
        page = explain(Counting(), torch.ones(2), backend=lambda gm, _: lambda *_: [torch.zeros(2)])
    assert page.facts.difference == 1 and "differ" in page.advice[0].what
    assert page.advice[1].site == page.facts.given_up[0].site and "calls" in page.advice[1].why


@pytest.mark.parametrize(
    ("arguments", "options", "word"),
    [
        ((torch.ones(1),), {}, "Tensor"),
        ((torch.neg, torch.ones(1)), {"backend": CompilerBackend}, "CompilerBackend()"),
        ((torch.neg, torch.ones(1)), {"backend": torch}, "my_compiler.backend"),
        ((torch.neg, torch.ones(1)), {"more_inputs": torch.ones(2)}, "list"),
        ((torch.neg, torch.ones(1, device="meta")), {}, "meta"),
    ],
)
def test_a_slip_is_named(arguments, options, word):
    with pytest.raises(CourseError) as error:
        explain(*arguments, **options)
    assert word in str(error.value)


@pytest.mark.parametrize("name", ["reference", "lab 21"])
def test_kernels_have_their_names_in_the_profiler(explained, name):
    compiled, x = torch.compile(Model().blocks, backend=BACKENDS[name]()), torch.randn(ROWS, WIDTH)
    (kernel,) = kernels_of(explained(name), "tanh")
    with torch.no_grad():
        expected = compiled(x)
        with torch.profiler.profile() as profile:
            assert torch.equal(compiled(x), expected)
    assert sum(event.name == kernel.launch.name for event in profile.events()) == BLOCKS


def test_the_page_in_a_browser(explained, tmp_path):
    page = explained("reference")
    page.save(path := tmp_path / "page.html")
    (tanh,) = kernels_of(page, "tanh")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium())
        tab, trouble = browser.new_page(viewport={"width": 390, "height": 800}), []
        tab.on("pageerror", trouble.append)
        tab.on("request", lambda request: request.url == path.as_uri() or trouble.append(request))
        tab.goto(path.as_uri())
        assert tab.evaluate("document.documentElement.scrollWidth") <= 390

        shown = tab.locator(".kernel:visible h4 code")
        tab.get_by_role("button", name="self.linear(x)").click()
        tab.keyboard.press("ArrowDown")
        expect(tab.locator(":focus")).to_contain_text('"ran"</script> {{ 7 * 7 }}')
        expect(shown).to_have_text([tanh.launch.name])
        expect(tab.locator(".op.chosen:visible")).to_have_count(4)  # two captured, and two lowered
        expect(tab.locator("circle.chosen")).to_have_count(1)
        for key in ("Tab", "Tab", "Enter"):
            tab.keyboard.press(key)
        expect(tab.locator("pre:visible")).to_contain_text(tanh.launch.code.splitlines()[0])
        for key in ("Shift+Tab", "Enter"):
            tab.keyboard.press(key)
        expect(shown).to_have_count(len(page.kernels))
        assert tab.title() != "ran" and not trouble

        def is_dark(frame):
            colour = frame.locator("body").evaluate("e => getComputedStyle(e).backgroundColor")
            return max(map(int, colour[4:-1].split(","))) < 64

        for scheme in ("light", "dark"):
            tab.emulate_media(color_scheme=scheme)
            assert is_dark(tab) == (scheme == "dark")
        # In a notebook it follows JupyterLab's theme.
        tab.emulate_media(color_scheme="null")
        tab.set_content(f'<body data-jp-theme-light="false">{page._repr_html_()}')
        frame = tab.frame_locator("iframe")
        assert is_dark(frame)
        expect(frame.locator(".line[aria-pressed=true]")).to_have_count(1)
