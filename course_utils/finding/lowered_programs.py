"""Programs around the patterns of lab 10. They are for inference."""

from course_utils.finding.writing import Source, Writer

_DTYPES = "float", "bfloat16", "half", "double", "long", "int"
_NUMBERS = "1", "1.0", "0.0", "-0.0", "True", "2"


def _operand(w: Writer, name: str, shape: tuple[int, ...], dtype: str = "") -> str:
    """A tensor that a kernel could take, or sometimes one that only broadcasts or promotes."""
    shape = w.usually(shape, shape[-1:], (4, 4), (4, 1), (1,), ())
    w.tensor(name, shape, w.usually(dtype, ".double()", ".bfloat16()"))
    return w.usually(name, "2")


def copies_and_casts(w: Writer) -> Source:
    w.tensor("x", (4, 4), f"{w.pick('', '.mul(1e5)')}.{w.pick(*_DTYPES)}()")
    w.line("y = x")
    for _ in range(w.pick(1, 2)):
        there_and_back = f".{w.pick(*_DTYPES)}().to(x.dtype)"
        views = ".view(2, 8).view(-1, 4)", ".t().contiguous()", ".t()", ".reshape(-1)"
        w.line(f"y = y{w.pick('.clone()', there_and_back, there_and_back, w.pick(*views))}")
        w.share("y")
    w.line(w.usually("pass", "x.add_(1)"))
    return w.finish(w.pick("y + 1", "y", "y.view(torch.int8) + 1"))


def views_then_pointwise(w: Writer) -> Source:
    shapes = (2, 2, 4), (4, 1, 4), (1, 4, 4), (8, 2), (16,)
    shape = w.usually(*shapes)
    w.tensor("x", w.usually((4, 4), (1, 16), (2, 2, 4)))
    w.tensor("y", w.usually((4, 4), (4, 1, 4)))
    w.tensor("z", w.pick(shape[-1:], shape[-2:], ()))
    w.line(f"a = x.view{shape}")
    other = w.pick("z", f"y.view{shape}", f"y.view{w.pick(*shapes)}", "a", "2")
    forms = "a * {}", "torch.add(a, {}, alpha=3)", "(a - {}).sin()", "a.cumsum(0) * {}"
    w.line(f"r = {w.pick(*forms).format(other)}")
    w.share("a")
    return w.finish("r")


def repeats(w: Writer) -> Source:
    w.tensor("x", (4, 4), w.pick("", ".mul(3).long()", ".gt(0)"))
    forms = "x + {}", "1 / (x * {})", "torch.add(x, x, alpha={})", "torch.rand(4) + {}"
    form = w.pick(
        *forms, "1 / torch.add(-0.0 * x.abs(), x.abs(), alpha={})", "x.max(0).values * {}"
    )
    w.line(f"a = {form.format(first := w.pick(*_NUMBERS))}")
    w.line(w.usually("pass", "x.add_(x)"))
    w.line(f"b = {form.format(w.pick(first, w.pick(*_NUMBERS), w.pick('0.0', '-0.0')))}")
    return w.finish(*w.pick(("a.flip(0)", "b.flip(-1)"), ("a", "b"), ("a[1:]", "b.flip(0)")))


def gates(w: Writer) -> Source:
    dtype = w.usually("", ".bfloat16()", ".half()")
    w.tensor("x", (4, 4), dtype)
    rare = "x / torch.add((-x).exp(), 1, alpha=3)", "x / ((-x).exp() + 2)", "F.silu(x.t())"
    w.line(f"s = {w.usually('F.silu(x)', *rare)}")
    w.share("s")
    return w.finish(w.pick("s * {}", "{} * s").format(_operand(w, "y", (4, 4), dtype)))


def norms(w: Writer) -> Source:
    w.tensor("x", (4, 4))
    w.input("eps", "torch.tensor(0.5)")
    sums = "x + {}", "{} + x", "x + {}", "torch.add(x, {}, alpha=2)"
    w.line(f"h = {w.pick('x', w.pick(*sums)).format(_operand(w, 'y', (4, 4)))}")
    mean = f"h.pow(2).mean({w.usually('-1, keepdim=True', '0, keepdim=True', '-1')})"
    shifted = w.usually("{} + 0.5", "{} + eps", "torch.add({}, 0.5, alpha=3)", "{} + 1e-06")
    w.line(f"u = h * torch.rsqrt({shifted.format(mean)})")
    w.share("h", "u")
    return w.finish(w.pick("u * {}", "{} * u").format(w.usually(_operand(w, "v", (4,)), "h[0]")))
