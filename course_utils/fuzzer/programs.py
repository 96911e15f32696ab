"""A family of programs around the pattern of each of the course's passes."""

from collections.abc import Sequence

from course_utils.fuzzer.eager_comparison import Graph
from course_utils.fuzzer.program_writer import DISTURBANCES, Family, Source, Writer

_LEARNS = ".requires_grad_()"

_HOOKS = (
    "; {0}.register_forward_hook(lambda layer, args, y: y + 1)",
    "; {0}.register_forward_pre_hook(lambda layer, args: args[0] * 2)",
)

_DTYPES = "float", "bfloat16", "half", "double", "long", "int"
_NUMBERS = "1", "1.0", "0.0", "-0.0", "True", "2"

_FLOATS = "bfloat16", "float", "half", "double"


# Labs 02 and 07: Dynamo's graphs, which still have writes and modes


def silu(w: Writer) -> Source:
    w.tensor("x", (4, 4), w.usually("", _LEARNS, ".mul(3).long()", ".bfloat16()", ".cfloat()"))
    w.tensor("z", (4, 4))
    w.line(f"y = {w.pick('x', 'x + 1', 'x.T')}")
    spelt = w.usually("torch.sigmoid({})", "{}.sigmoid()", "F.sigmoid(input={})", "{}.sigmoid_()")
    sigmoid = w.usually(spelt, "torch.sigmoid({}, out=z)")
    w.line(f"s = {sigmoid.format(w.usually('y', '(y + 1)', 'y.T', 'z'))}")
    w.disturb("y", "s", "x")
    w.disturb("y", "s", "z")
    rare = "s * y", "y.mul(s)", "torch.mul(other=s, input=y)", "torch.mul(y, s, out=z)", "y.mul_(s)"
    w.line(f"r = {w.usually('y * s', *rare)}")
    w.disturb("r", "y", "z")
    w.share("s", "y", "z")
    return w.finish(w.usually("r", "r * r.sigmoid()", "r.sigmoid() * y"))


def effects(w: Writer) -> Source:
    w.tensor("x", (4, 4))
    w.tensor("z", (4, 4), w.pick("", _LEARNS))
    names = ["x", "z"]
    for name in "abc"[: w.pick(1, 2, 3)]:
        made = "{} + 1", "{}.T", "{}[1:].sin()", "torch.rand_like({})", "torch.add(x, other={})"
        w.line(f"{name} = {w.pick(*made).format(w.pick(*reversed(names)))}")
        names.append(name)
        if w.pick(False, True):
            w.line(w.pick(*DISTURBANCES).format(w.pick(*reversed(names))))
    w.share(*names)
    return w.finish(w.pick("{}.cos()", "{} * z.sum()").format(w.pick(*reversed(names))))


def cat_then_pointwise(w: Writer) -> Source:
    kind = w.usually("", _LEARNS, ".half()", ".mul(3).long()")
    w.tensor("x", (8, 8), kind)
    w.tensor("y", (8, 8), w.usually(kind, ".bfloat16()", ".double()"))
    w.tensor("z", (16, 8))
    pieces = w.usually("[x, y]", "(x, x)", "[x.sin(), y, x]", "x.split(4)")
    options = w.usually("", ", 1", ", dim=-1", ", axis=1", ", out=z")
    w.line(f"c = torch.{w.usually('cat', 'concat', 'concatenate')}({pieces}{options})")
    w.disturb("x", "c")
    views = ".view(-1)", ".flatten().unsqueeze(0)", ".view(torch.bfloat16)", ".view(torch.int32)"
    w.line(f"v = c{w.pick('', *views, '.reshape(4, -1)', '.T')}")
    w.disturb("c", "v", "y")
    op = w.pick("tanh", "relu", "sigmoid")
    w.line("r = " + w.usually("v.{}()", "torch.{}(v)", "v.{}_()", "torch.{}(v, out=z)").format(op))
    w.share("c", "v", "z")
    return w.finish("r")


def swaps_and_products(w: Writer) -> Source:
    learns = w.pick("", _LEARNS)
    w.tensor("x", (3,) * w.pick(3, 2, 4), learns)
    w.tensor("m", w.usually((3, 3), (3,)), learns)
    w.tensor("b", (3,))
    others = ".transpose(0, 1)", ".permute(0, 2, 1)", ".permute(1, 0, 3, 2)", ".T", ".t()"
    swap = w.pick(".mT", w.pick(".transpose(-1, -2)", *others))
    linear = f"F.linear({{}}, m{w.pick('', ', b')})"
    if w.pick(False, True):
        w.line(f"s = x{swap}")
        w.disturb("s", "x")
        rare = "torch.bmm(s, s)", "torch.matmul(x, s)", "torch.matmul(s, m, out=x.clone())"
        w.line(f"r = {w.pick(linear.format('s'), w.usually('s @ m', *rare))}")
        w.share("s")
        return w.finish("r")
    w.line(f"y = {linear.format('x')}")
    w.disturb("y", "x", "m")
    w.line(f"s = y{swap}")
    w.disturb("y", "s")
    w.share("y", "s", "s.mT.view(-1)")
    return w.finish(w.usually("s.contiguous()", "s.mT.view(-1)", "s.sin().mT.view(-1)"))


# Labs 03 and 07: programs with layers among their inputs


def conv_then_norm(w: Writer) -> Source:
    dims, dtype = _layers(w)
    w.tensor("x", w.usually((2,), ()) + (4,) * (1 + dims), dtype)
    w.tensor("scale", (4,))
    w.line("y = conv(x)")
    w.disturb("y", "x", "conv.weight.detach()")
    by_hand = "F.batch_norm(y, bn.running_mean, bn.running_var, scale.exp(), eps=0.5)"
    w.line(f"r = {(norm := w.usually('bn(y)', by_hand))}")
    w.share("y")
    # If statistics that one call has read are then trained by another, eager's own gradient is
    # wrong: backward reads the new ones. So the second norm is of the same kind as the first.
    return w.finish(w.usually("r", norm.replace("(y", "(conv(r)"), "r + conv(x)"))


def conv_and_norm_modules(w: Writer) -> Source:
    """A symbolic trace has no shapes, so the input is always a batch. It must come first."""
    w.input("x", "")
    dims, dtype = _layers(w, hooks=True)
    w.tensor("x", (2,) + (4,) * (1 + dims), dtype)
    w.line("y = conv(x)")
    by_hand = "F.batch_norm(y, bn.running_mean, bn.running_var, {}, eps=0.5)"
    rare = by_hand.format("bn.weight"), by_hand.format("bn.running_var.exp()")
    w.line(f"r = {w.usually('bn(y)', *rare)}")
    w.share("y")
    return w.finish(w.usually("r", "bn(conv(r))", "r + conv(x)"))


def identities(w: Writer) -> Source:
    w.tensor("x", (4, 4))
    impostor = (
        "type('Minus', (nn.Identity,), {'forward': lambda _, x: -x, '__module__': 'torch.nn'})()"
    )
    w.input("layer", w.usually("nn.Identity()", impostor) + w.usually("", *_HOOKS).format("layer"))
    w.line(f"y = {w.pick('layer(x.sin())', 'layer(input=x)', 'layer(layer(x))')}")
    w.disturb("y", "x")
    return w.finish(w.pick("y.cos()", "y"))


def _layers(w: Writer, hooks: bool = False) -> tuple[int, str]:
    dims, dtype = w.usually(2, 1, 3), w.usually("", ".bfloat16()", ".double()")
    setting = w.usually("", ", bias=False", ", groups=2", ", stride=2", ", padding=1")
    conv = f"nn.{w.usually('Conv', 'ConvTranspose')}{dims}d(4, 4, 1{setting}){dtype}"
    if hooks:
        conv = w.usually("{}", "nn.utils.parametrizations.weight_norm({})").format(conv)
    w.input("conv", conv + (w.usually("", *_HOOKS).format("conv") if hooks else ""))
    setting = w.pick("", ", eps=0.5") + w.usually("", ", affine=False")
    wide = dtype if dtype == ".double()" else ""  # beside half precision, a norm stays in float32
    norm = f"nn.BatchNorm{dims}d(4{setting}){wide}{w.usually('.eval()', '')}"
    w.input("bn", norm + "; [t.data.uniform_(1, 3) for t in bn.state_dict().values() if t.ndim]")
    return dims, dtype


# Lab 10: lowered graphs, for inference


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


# Lab 16: held graphs, for inference


def cast_norms(w: Writer) -> Source:
    dtype = w.usually(*_FLOATS)
    w.tensor("x", (4, 4), f".mul({w.pick(1, 300)}).{dtype}()")
    w.tensor("v", w.usually((4,), (4, 4), (1,), (4, 1)), f".{w.usually(dtype, *_FLOATS)}()")
    up = w.usually(".float()", ".to(torch.float32)", ".half()", ".double()", ".exp().float()", "")
    w.line(f"h = {w.usually('x', 'x.T')}{up}")
    w.disturb("x", "h")
    mean = f"h.pow(2).mean({w.usually('-1', '0', '1')}, keepdim=True)"
    w.line(f"u = h * torch.rsqrt({mean} + {w.pick('1e-06', '0.5')})")
    w.disturb("x", "u")
    rare = "u.type_as(v)", "u.half()", "u.bfloat16()", "u.sin()", "x.type_as(u)", "u.long()"
    w.line(f"d = {w.usually('u.to(x.dtype)', *rare)}")
    w.disturb("x", "d")
    w.line(f"r = {w.usually(w.pick('v * d', 'd * v'), 'd * 2', 'd + v', 'd.mul_(v)')}")
    w.share("h", "u", "d")
    return w.finish(w.usually("r", "r.T.view(-1)"))


def adds_in_place(w: Writer) -> Source:
    w.tensor("x", (4, 4), w.usually("", ".half()"))
    w.tensor("y", w.usually((4, 4), (4,)))
    w.line(f"base = {w.pick('x.sin()', 'x.sin()', 'x', 'x.contiguous()')}")
    w.line(f"a = {w.pick('base', 'base.T', 'base.view(4, 4)', 'base.float()')}")
    w.line(w.usually("pass", "a = a.repeat(1, 2)[:, :4]"))
    w.line(f"early = {w.pick('base[0]', 'a.cos()', 'a.T')}")
    adding = "a += {}", "a = a.add_({})", "a.add_({})", "a = a.add_({}, alpha=3)"
    for _ in range(w.pick(1, 2)):
        w.line(w.pick(*adding).format(w.usually("y", "2", "a")))
    w.disturb("a", "base", "y")
    w.share("base", "early")
    return w.finish(w.pick("a.relu()", "a", "a.contiguous().mul_(2) + a"))


# Lab 21: decomposed graphs, for a code generator

_ODD = "torch.tensor([0.0, -0.0, 1, -1, 0.1, -3, 100, -100, torch.inf, -torch.inf, torch.nan])"


def _laid_out(w: Writer, name: str, shape: tuple[int, ...], values: str) -> None:
    """An input that broadcasts to the shape. `values` makes a tensor of the sizes in its braces."""
    own = w.usually(shape, shape[-1:], (*shape[:-1], 1), (1, *shape[1:]), ())
    wider = (*own[:-1], 2 * own[-1] + 1) if own else ()
    views = [
        f"{values.format(own[::-1])}.permute({tuple(range(len(own)))[::-1]})",
        f"{values.format(wider)}[..., 1::2]",
        f"{values.format(own)}.expand({shape})",
    ]
    w.input(name, w.usually(values.format(own), *views) if own else values.format(own))


def _a_shape(w: Writer) -> tuple[int, ...]:
    """Rows of 16 floats fill a vector. Longer and shorter ones have a tail."""
    return *w.pick((3,), (), (2, 3), (1,), (4, 1)), w.pick(4, 37, 16, 3, 1)


def odd_values(w: Writer) -> Source:
    """Rounding could flip a comparison, so only the last step is one that may round otherwise."""
    shape, names = _a_shape(w), ["x", "y"]
    for name in names:
        _laid_out(w, name, shape, f"{_ODD}[torch.randint(11, {{}})]")
    number = w.pick("2", "0.1", "0.0", "-0.0", "-1", "torch.inf", "-torch.inf", "torch.nan", "True")
    forms = (
        *("{0} + {1}", "{0} * {1}", "{0} - {1}", "{0} / {1}", "-{0}", "{0}.abs()", "{0}.relu()"),
        *(
            "{0} * {2}",
            "{0} + {2}",
            "{0} / {2}",
            "2 - {0}",
            "1 / {0}",
            "{0} ** 2",
            "{0} ** 3",
            "{0} * ({1} > 0)",
        ),
        *("torch.where({0} <= {1}, {0}, {2})", "{0}.masked_fill(~({1} != {2}), -0.0)"),
        *("torch.add({0}, {1}, alpha=2)", "({0} == {1}).float()", "({0}.double() * 3).float()"),
        # Of two zeros, eager's maximum gives either, so the sum makes them alike.
        *("torch.maximum({0}, {1}) + 0", "torch.minimum({0}, {1}) + 0"),
        "{0} - ({1}.amax(-1, keepdim=True) + 0)",
    )
    for name in "abcd"[: w.pick(1, 2, 3, 4)]:
        first, second = w.pick(*reversed(names)), w.pick(*names)
        w.line(f"{name} = {w.pick(*forms).format(first, second, number)}")
        names.append(name)
    last = "", ".exp()", ".tanh()", ".erf()", ".log()", ".sqrt()", ".rsqrt()", ".sigmoid()", " < 1"
    rows = ".softmax(-1)", ".clamp(-9, 9).sum(-1)", ".abs().mean(-1, keepdim=True)"
    return w.finish(names[-1] + w.pick(*last, *rows), *w.usually((), names[-2:-1]))


def rows_and_views(w: Writer) -> Source:
    shape, names = _a_shape(w), ["x", "y"]
    w.tensor("x", shape)
    _laid_out(w, "y", shape, "torch.randn({})")
    forms = (
        *("{0} + {1}", "{0} * {1}.tanh()", "{0}.sin() - {1}.cos()", "F.gelu({0})", "F.silu({0})"),
        *("{0}.softmax(-1)", "{0}.log_softmax(-1)", "{0}.softmax(0)", "{0}.sum(-1, keepdim=True)"),
        *("{0} - {1}.mean(-1, keepdim=True)", "{0} * {1}.sigmoid().amax(-1, keepdim=True)"),
        *(
            "{0} + {1}.mean(0)",
            "{0} + {1}.mean()",
            "{0}.mean(-1)[..., None]",
            "{0}.mean(-1).mean(-1)",
        ),
        *("F.layer_norm({0}, {0}.shape[-1:], eps=0.1)", "F.rms_norm({0}, {0}.shape[-1:], eps=0.1)"),
        *("{0}.transpose(0, -1).cos().transpose(0, -1)", "{0}[..., :1] + {1}", "{0}.flip(-1)"),
        *("{0}.flatten().sin().view_as({0})", "{0}.contiguous()", "{0} @ torch.eye({0}.shape[-1])"),
        *("{0}.mul_(0.5)", "{0} + torch.rand_like({0})", "torch.cat([{0}, {0}])[: len({0})]"),
    )
    for name in "abcde"[: w.pick(2, 1, 3, 4, 5)]:
        first, second = w.pick(*reversed(names)), w.pick(*names)
        w.line(f"{name} = {w.pick(*forms).format(first, second)}")
        names.append(name)
    w.share(*names)
    return w.finish(names[-1])


# For each of the course's passes, the graph that it takes and the programs that concern it.
SUBJECTS: dict[str, tuple[Graph, Sequence[Family]]] = {
    "rewrite_silu": ("dynamo", [silu]),
    "remove_dead_code": ("dynamo", [effects]),
    "rewrite_conv_bn": ("dynamo", [conv_then_norm]),
    "fold_modules": ("traced", [conv_and_norm_modules]),
    "remove_identity": ("traced", [identities]),
    "sink_cat_after_pointwise": ("dynamo", [cat_then_pointwise]),
    "fuse_permutes": ("dynamo", [swaps_and_products]),
    "remove_noops": ("lowered", [copies_and_casts]),
    "sink_views": ("lowered", [views_then_pointwise]),
    "remove_redundant": ("lowered", [repeats]),
    "fuse_swiglu": ("lowered", [gates]),
    "fuse_norms": ("lowered", [norms]),
    "fuse_cast_norms": ("held", [cast_norms]),
    "undo_inplace_adds": ("held", [adds_in_place]),
    "generate_kernels": ("decomposed", [odd_values, rows_and_views]),
}
