"""Programs around the patterns of labs 02 and 07, for graphs that still have writes and modes."""

from course_utils.finding.writing import DISTURBANCES, Source, Writer

_LEARNS = ".requires_grad_()"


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
