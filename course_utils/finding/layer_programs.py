"""Programs with layers among their inputs, around the patterns of labs 03 and 07."""

from course_utils.finding.writing import Source, Writer

_HOOKS = (
    "; {0}.register_forward_hook(lambda layer, args, y: y + 1)",
    "; {0}.register_forward_pre_hook(lambda layer, args: args[0] * 2)",
)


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
