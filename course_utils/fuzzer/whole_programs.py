"""Programs for a whole compiler: any chain of views, dtypes, reductions, indexing and layers."""

from course_utils.fuzzer.program_writer import Family, Source, Writer

# Each takes tensors of three dimensions, and gives one. `{d}` is a dimension.
_VIEWS = (
    *("{0}.transpose({d}, -1)", "{0}.permute(2, 0, 1)", "{0}.flip({d})", "{0}.roll(1, {d})"),
    *("{0}.flatten(0, 1)[None]", "{0}.flatten(1)[:, None]", "{0}.reshape({0}.shape[::-1])"),
    *(
        "{0}[:, ::2]",
        "{0}[..., -3:]",
        "{0}.select({d}, -1).unsqueeze({d})",
        "{0}.chunk(2, {d})[-1]",
    ),
    *("{0}[:1].expand(3, -1, -1)", "{0}.repeat(1, 2, 1)", "{0}.repeat_interleave(2, {d})"),
    *("{0}.contiguous()", "F.pad({0}, (1, 2, 0, 1), value=0.5)", "{0}.tril()"),
    *("torch.cat([{0}, -{0}.cos()], {d})", "torch.stack([{0}, {0} * 2], -1).flatten(2)"),
    "{0}.index_select({d}, torch.arange(5) % {0}.shape[{d}])",
    "{0}.gather({d}, torch.arange({0}.numel()).view({0}.shape) % {0}.shape[{d}])",
    "{0}[torch.tensor([0, -1]), :, torch.tensor([[-1], [0]])]",
)
_ARITHMETIC = (
    *("{0} * {0}.tanh()", "F.gelu({0})", "{0}.relu() - 0.5", "{0} + {1}.mean()", "F.silu({0})"),
    *("{0}.sum({d}, keepdim=True) / 4", "{0} - {0}.amax({d}, keepdim=True)", "{0}.softmax({d})"),
    *("{0}.mean((0, 2), keepdim=True) + {0}", "{0}.var({d}, correction=0, keepdim=True)"),
    *("F.layer_norm({0}, {0}.shape[1:], eps=0.1)", "{0} + torch.arange({0}.shape[-1]) % 3"),
    *("{0}.cumsum({d}) / 4", "{0}.double().sin().to({0}.dtype)"),
    *("{0} @ {0}.mT / {0}.shape[-1]", "{0}.mT @ {0}.cos() / {0}.shape[1]"),
    "F.scaled_dot_product_attention({0}[None], {0}.sin()[None], {0}[None], is_causal={causal})[0]",
    *("F.max_pool2d({0}, 3, 2, 1)", "F.avg_pool2d({0}, 3, 1, 1)"),
)
# The memory of these is not what their elements are.
_DISGUISED = (
    "torch.complex({0}.float(), {0}.float().cos()).conj().imag * 2",
    "{0} * (torch.arange({0}.shape[-1]) * 51).to(torch.uint8).view(torch.bool)",
)
_FOR_INTEGERS = (
    *("{0} + {1}", "{0} * {1}", "{0} - 100", "-{0}", "{0}.abs()", "{0} // 7", "{0} % 5", "~{0}"),
    *("{0} & {1}", "{0} ^ 85", "torch.maximum({0}, {1})", "torch.where({0} > {1}, {0}, 3)"),
    *("({0} != 0) * {1}", "{0}.to(torch.int8)", "{0}.to(torch.uint8)", "{0}.long() * 2**40"),
    *("{0}.sum({d}, keepdim=True) + {1}", "{0}.amin({d}, keepdim=True) - {1}", "{0}.clamp(-3, 9)"),
    *("({0} < 2).any({d}, keepdim=True) + {1}", "{0}.div(3, rounding_mode='trunc')"),
)


def chains(w: Writer) -> Source:
    shape = w.pick(2, 1, 3), w.pick(4, 7, 1, 50), w.pick(8, 37, 64, 1)
    w.tensor("x", shape, w.usually("", ".bfloat16()", ".half()", ".mT", "[:, 1::2]"))
    return _finish(w, _chain(w, ["x"], (*_VIEWS, *_ARITHMETIC, *_ARITHMETIC, *_DISGUISED)))


def integers(w: Writer) -> Source:
    for name in "xy":
        dtype = w.pick("long", "int", "short", "char", "byte")
        w.input(name, f"torch.randint(-200, 200, (2, 3, {w.pick(19, 1)})).{dtype}()")
    return _finish(w, _chain(w, ["x", "y"], _FOR_INTEGERS))


def layers(w: Writer) -> Source:
    groups, dtype = w.pick(1, 2, 6), w.usually("", ".bfloat16()", ".half()")
    inputs, outputs = groups * w.pick(3, 1, 40), groups * w.pick(1, 2, 16, 35)
    w.tensor("x", (w.pick(1, 2), inputs, w.pick(9, 5), w.pick(8, 13)), dtype)
    window = w.pick("1", "3", "(2, 3)"), w.pick(1, 2), w.pick(0, 1, (2, 0)), w.pick(1, 2)
    settings = (
        f"{inputs}, {outputs}, {', '.join(map(str, window))}, {groups}, {w.pick(True, False)}"
    )
    w.input("conv", f"nn.Conv2d({settings}){dtype}")
    w.input("linear", f"nn.Linear({outputs}, {w.pick(16, 1, 70)}){dtype}")
    w.line(f"y = conv(x){w.pick('', '.relu()', '.sigmoid() * 2')}")
    w.line(f"z = {w.pick('y.flatten(2)', 'linear(y.flatten(2).mT)', 'linear(y.mean(2).mT)')}")
    return _finish(w, _chain(w, ["y[0]", "z"], (*_VIEWS, *_ARITHMETIC)))


def caches(w: Writer) -> Source:
    """An input is written in part, and is read before or after."""
    w.tensor("cache", (2, 6, 8))
    w.tensor("x", (2, 2, 8))
    w.input("at", f"torch.tensor({w.pick([1, 2], [5, 0], [-1, 3])})")
    old = w.usually("x", "cache[:, :2] * x", "cache[:, 1:3]")
    w.line(f"old = {old}")
    new = w.pick("x", "x.sin()", "old + 1", "x[:1]")
    writes = "cache[:, at] = {0}", "cache[:, 2:4] = {0}", "cache[:, -1] = ({0})[:, 0]"
    for _ in range(w.usually(1, 2)):
        w.line(w.pick(*writes, "cache[:, at] += {0}", "cache.mul_(2)").format(new))
    return w.finish(w.pick("x @ cache.mT", "cache.sum(1)", "cache[0]"), *w.usually((), ["old"]))


def _chain(w: Writer, names: list[str], forms: tuple[str, ...]) -> list[str]:
    for name in "abcdef"[: w.pick(2, 1, 3, 4, 6)]:
        first, second = w.usually(names[-1], *names), w.pick(*names)
        choices = {"d": w.pick(-1, 1, 0), "causal": w.pick(False, True)}
        w.line(f"{name} = {w.pick(*forms).format(first, second, **choices)}")
        names.append(name)
    return names


def _finish(w: Writer, names: list[str]) -> Source:
    w.share(*names)
    return w.finish(names[-1])


FAMILIES: list[Family] = [chains, layers, integers, caches]
