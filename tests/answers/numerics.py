from tests.answers import costly, right, shortcut, wrong

NEAR = "(actual - exact).abs() <= slack * last_place.maximum(eagers_error)"
EAGERS_ERROR = "(eager - exact).abs().nan_to_num(nan=0, posinf=0).max()"
PAIR_NEIGHBOURS = "x[..., 0::2] + x[..., 1::2]"

BY_SCALING = """
def round_fraction(x, bits):
    exponent = torch.frexp(x.double()).exponent.clamp(min=-125)
    step = 2.0 ** (exponent - 1 - bits).double()
    return ((x / step).round() * step).float()
"""

BY_AN_INTERPRETER = """
def run_as_fused(gm, inputs):
    class Fused(torch.fx.Interpreter):
        def run_node(self, node):
            if node.op == "output" or node.target is aten.mm.default:
                args = map_arg(node.args, lambda n: self.env[n].to(dtype_of(n)))
                return args[0] if node.op == "output" else torch.mm(*args).float()
            if node.target is aten._to_copy.default:
                return self.env[node.args[0]]
            return super().run_node(node).float()

    return Fused(gm).run(*inputs)
"""

FROM_A_POWER_OF_TWO = """
def invariant_sum(x):
    n = x.shape[1]
    x = F.pad(x, (0, (1 << (n - 1).bit_length()) - n))
    while x.shape[1] > 1:
        x = torch.add(*x.chunk(2, 1))
    return x.squeeze(1)
"""

AGAINST_EAGER = """
def is_miscompiled(function, compiled, inputs):
    actual, eager = outputs_of(function, inputs, compiled), outputs_of(function, inputs)
    try:
        torch.testing.assert_close(actual, eager, equal_nan=True, {})
    except AssertionError:
        return True
    return False
"""

ONE_TOLERANCE_FOR_AN_OUTPUT = """
def is_miscompiled(function, compiled, inputs):
    runs = outputs_of(function, inputs, compiled), outputs_of(function, inputs)
    if [(t.shape, t.dtype) for t in runs[0]] != [(t.shape, t.dtype) for t in runs[1]]:
        return True
    for got, eager, exact in zip(*runs, exact_outputs_of(function, inputs)):
        tolerance, usable = 0, eager.isfinite() & exact.isfinite()
        if eager.is_floating_point() and usable.any():
            ulp = torch.finfo(eager.dtype).eps * exact[usable].abs().max()
            tolerance = {} * ((eager - exact)[usable].abs().max() + ulp).item()
        is_eagers = got.isclose(eager, 0, 0, equal_nan=True)
        if not (is_eagers | got.double().isclose(exact.double(), 0, tolerance, True)).all():
            return True
    return False
"""

BY_THE_WORST_ELEMENT = """
def is_miscompiled(function, compiled, inputs):
    theirs, ours = outputs_of(function, inputs), outputs_of(function, inputs, compiled)
    truths, verdicts = exact_outputs_of(function, inputs), [len(ours) != len(theirs)]
    for number in range(min(len(ours), len(theirs))):
        a, e, t = ours[number], theirs[number], truths[number]
        if a.size() != e.size() or a.dtype is not e.dtype:
            return True
        worst = 0.0
        if e.dtype.is_floating_point:
            floor = torch.finfo(e.dtype).eps * t.abs()
            spread = [d for d in ((e - t).abs() + floor).flatten().tolist() if d < float("inf")]
            worst = max(spread, default=0.0)
        bad = (a != e) & (a != t) & ~(a.isnan() & (e.isnan() | t.isnan()))
        verdicts.append(not bool(((a.double() - t.double()).abs()[bad] <= 15 * worst).all()))
    return any(verdicts)
"""

ONE_AT_A_TIME = """
def choose_narrow(gm, error_of, budget):
    narrow = set()
    for node in values_of(gm):
        if error_of(narrow | {node}) <= budget:
            narrow.add(node)
    return narrow
"""

A_SECOND_LOOK = """    for node in values_of(gm):
        more = narrow | {node}
        if bytes_moved(gm, more) < bytes_moved(gm, narrow) and error_of(more) <= budget:
            narrow = more
    return narrow"""

ANSWERS = [
    wrong(
        "round_fraction",
        "truncates",
        {"(carried >>": "(pattern >>"},
        fails="as bfloat16 does",
        textbook=True,
    ),
    wrong("round_fraction", "ties away from zero", {"+ is_odd": "+ 1"}, fails="ties"),
    wrong(
        "round_fraction",
        "no care for NaN",
        {"torch.where(x.isnan(), x, rounded)": "rounded"},
        fails="every nan stays one",
    ),
    shortcut(
        "round_fraction", "bfloat16", "def round_fraction(x, bits): return x.bfloat16().float()"
    ),
    right("round_fraction", "by scaling", BY_SCALING),
    wrong(
        "run_as_fused", "eager", "def run_as_fused(gm, inputs): return gm(*inputs)", fails="a chain"
    ),
    wrong(
        "run_as_fused",
        "a product in float32",
        {"node.args, in_memory": "node.args, in_registers.get"},
        fails="a product in the middle",
    ),
    wrong(
        "run_as_fused",
        "casts round",
        {"op is aten._to_copy.default": "False"},
        fails="casts in the program",
    ),
    wrong(
        "run_as_fused", "always bfloat16", {"dtype_of(node)": "torch.bfloat16"}, fails="float16 too"
    ),
    wrong("run_as_fused", "no keywords", {", **node.kwargs": ""}, fails="a chain"),
    right("run_as_fused", "by an interpreter", BY_AN_INTERPRETER),
    wrong(
        "invariant_sum",
        "folds in half",
        {PAIR_NEIGHBOURS: "torch.add(*x.chunk(2, -1))"},
        fails="padded with zeros",
        textbook=True,
    ),
    wrong(
        "invariant_sum",
        "pads at the front",
        {"(0, x.shape[-1] % 2)": "(x.shape[-1] % 2, 0)"},
        fails="padded with zeros",
    ),
    wrong(
        "invariant_sum",
        "left to right",
        "def invariant_sum(x): return sum(x.unbind(-1))",
        fails="a long row of equal terms",
    ),
    shortcut("invariant_sum", "sum", "def invariant_sum(x): return x.sum(-1)"),
    right("invariant_sum", "from a power of two", FROM_A_POWER_OF_TWO),
    wrong(
        "is_miscompiled",
        "assert_close",
        AGAINST_EAGER.format(""),
        fails="fewer roundings",
        textbook=True,
    ),
    wrong(
        "is_miscompiled",
        "a loose tolerance",
        AGAINST_EAGER.format("rtol=0.02, atol=0.02"),
        fails="the tanh form of gelu",
        textbook=True,
    ),
    wrong("is_miscompiled", "no slack", {"slack = 8": "slack = 0.5"}, fails="one more rounding"),
    wrong(
        "is_miscompiled",
        "no floor",
        {"last_place.maximum(eagers_error)": "eagers_error"},
        fails="eager is exactly right",
    ),
    wrong(
        "is_miscompiled",
        "eager's error in each element",
        {"posinf=0).max()": "posinf=0)"},
        fails="an ill conditioned variance",
    ),
    wrong(
        "is_miscompiled",
        "mean errors",
        {NEAR: "(actual - exact).abs().nan_to_num(0, 0).mean() <= slack * eagers_error"},
        fails="one wrong row among many",
    ),
    wrong(
        "is_miscompiled",
        "NaN is not far",
        {NEAR: f"~({NEAR.replace('<=', '>')})"},
        fails="a sigmoid that overflows",
    ),
    wrong(
        "is_miscompiled",
        "an overflow excuses all",
        {"posinf=0": "posinf=1e300"},
        fails="a fault where eager overflows",
    ),
    wrong(
        "is_miscompiled",
        "integers as eager's",
        {" | same(actual, exact.to(eager.dtype))": ""},
        fails="a choice that eager gets wrong",
    ),
    wrong(
        "is_miscompiled",
        "only the first output",
        {"is_wrong, actual,": "is_wrong, actual[:1],"},
        fails="a write that is lost",
    ),
    wrong(
        "is_miscompiled",
        "any number of outputs",
        {"len(actual) != len(eager) or ": ""},
        fails="a result is missing",
    ),
    wrong(
        "is_miscompiled",
        "runs the caller's model",
        {"slack = 8": "slack, _ = 8, function(*inputs)"},
        fails="a model in training mode",
    ),
    right(
        "is_miscompiled",
        "strict, with one tolerance for an output",
        ONE_TOLERANCE_FOR_AN_OUTPUT.format(3),
    ),
    right(
        "is_miscompiled",
        "lenient, with one tolerance for an output",
        BY_THE_WORST_ELEMENT,
    ),
    right("is_miscompiled", "the least slack that the contract allows", {"slack = 8": "slack = 3"}),
    right("is_miscompiled", "the most", {"slack = 8": "slack = 30"}),
    wrong(
        "choose_narrow",
        "everything",
        "def choose_narrow(gm, *_): return set(values_of(gm))",
        fails="a residual stream",
    ),
    wrong(
        "choose_narrow",
        "each by itself",
        {"error_of(narrow | group)": "error_of(group)"},
        fails="a residual stream",
    ),
    wrong(
        "choose_narrow",
        "names",
        {"return narrow": "return {node.name for node in narrow}"},
        fails="a residual stream",
    ),
    wrong(
        "choose_narrow",
        "too many trials",
        {"error_of(group) **": "min(error_of(group) for _ in range(9)) **"},
        fails="a residual stream",
    ),
    costly("choose_narrow", "all in float32", "def choose_narrow(*_): return set()", earns=(0, 0)),
    costly("choose_narrow", "in the graph's order", ONE_AT_A_TIME, earns=(0.2, 0.5)),
    right("choose_narrow", "a second look", {"    return narrow": A_SECOND_LOOK}),
]
