from tests.answers import right, wrong

SHAPES = "bias.dim() != 1 or x.shape[-1:] != bias.shape"
EMPTY = "x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, bias.dtype))"
SUM = "grad_z.sum_to_size(bias.shape)"
WIDE = "torch.promote_types(grad.dtype, torch.float32)"
PROGRAM = "def expose_fake(scale, x): return {}"
LIE = "the lie changes the result"

ANSWERS = [
    wrong(
        "saved_bytes",
        "adds up the tensors",
        {
            "storages[storage_id(tensor)] = tensor.untyped_storage()": "storages[tensor.data_ptr()] = tensor.nbytes",
            "storage.nbytes() for": "storage for",
        },
        fails="a slice keeps its whole storage",
        textbook=True,
    ),
    wrong(
        "saved_bytes",
        "lets ids be used again",
        {
            "= tensor.untyped_storage()": "= tensor.untyped_storage().nbytes()",
            "storage.nbytes() for": "storage for",
        },
        fails="storages that are freed at once",
    ),
    wrong(
        "saved_bytes",
        "counts views twice",
        {"storages[storage_id(tensor)]": "storages[len(storages)]"},
        fails="one storage saved three times",
    ),
    wrong(
        "fused_bias_gelu",
        "one line",
        "def fused_bias_gelu(x, bias): return torch.nn.functional.gelu(x + bias)",
        fails="half precision",
        textbook=True,
    ),
    wrong(
        "fused_bias_gelu",
        "the tanh form",
        {
            "0.5 * z * (1 + torch.erf(z / math.sqrt(2)))": "torch.nn.functional.gelu(z, approximate='tanh')"
        },
        fails="a matrix",
    ),
    wrong(
        "fused_bias_gelu",
        "narrows float64",
        {"torch.promote_types(dtype, torch.float32)": "torch.float32"},
        fails="three dimensions in float64",
    ),
    wrong("fused_bias_gelu", "keeps the layout", {".contiguous()": ""}, fails="a transposed input"),
    wrong(
        "fused_bias_gelu", "the dtype of x", {".to(dtype)": ".to(x.dtype)"}, fails="mixed dtypes"
    ),
    wrong(
        "fused_bias_gelu",
        "broadcasts",
        {SHAPES: "bias.dim() != 1"},
        fails="a bias that would broadcast",
    ),
    wrong(
        "bias_gelu_fake",
        "empty_like",
        "def bias_gelu_fake(x, bias): return torch.empty_like(x)",
        fails="a transposed input",
        textbook=True,
    ),
    wrong("bias_gelu_fake", "no promotion", {EMPTY: "x.new_empty(x.shape)"}, fails="mixed dtypes"),
    wrong(
        "bias_gelu_fake",
        "accepts more than the kernel",
        {SHAPES: "False"},
        fails="a bias that would broadcast",
    ),
    wrong(
        "bias_gelu_fake",
        "fixes the sizes",
        {"new_empty(x.shape,": "new_empty([int(n) for n in x.shape],"},
        fails="symbolic sizes",
    ),
    wrong(
        "BiasGeluGradient",
        "a matrix in its own dtype",
        {
            SUM: "grad_z.sum(0)",
            WIDE: "grad.dtype",
            "(*inputs)": "(*inputs, output)",
            "x, bias = ctx": "x, bias, _ = ctx",
        },
        fails="three dimensions in float64",
        textbook=True,
    ),
    wrong(
        "BiasGeluGradient",
        "sums over no dimensions",
        {SUM: "grad_z.sum(tuple(range(x.dim() - 1)))"},
        fails="a single row",
    ),
    wrong(
        "BiasGeluGradient",
        "reshapes with -1",
        {SUM: "grad_z.reshape(-1, len(bias)).sum(0)"},
        fails="no columns",
    ),
    wrong(
        "BiasGeluGradient", "stays in half precision", {WIDE: "grad.dtype"}, fails="half precision"
    ),
    wrong(
        "BiasGeluGradient",
        "keeps a tensor on ctx",
        {"(*inputs)": "(*inputs); ctx.z = inputs[0] + inputs[1]"},
        fails="only the inputs are saved",
    ),
    wrong("BiasGeluGradient", "no product rule", {"cdf + z * density": "cdf"}, fails="a matrix"),
    wrong(
        "expose_fake",
        "equal dtypes",
        PROGRAM.format("scale(x.half(), x[0].half()).half()"),
        fails=LIE,
    ),
    wrong("expose_fake", "decides nothing", PROGRAM.format("scale(x.half(), x[0]) + 1"), fails=LIE),
    wrong(
        "expose_fake",
        "differs anyway",
        PROGRAM.format("scale(x, x[0]) + torch.compiler.is_compiling()"),
        fails=LIE,
    ),
    wrong("BiasGeluGradient", "leaves the sum to autograd", {SUM: "grad_z"}, fails="a matrix"),
    wrong(
        "BiasGeluGradient",
        "adds before it widens",
        {"x.to(wide) + bias.to(wide)": "(x + bias).to(wide)"},
        fails="the negative tail in half precision",
    ),
    wrong(
        "bias_gelu_fake",
        "fixes the width",
        {"x.shape[-1:] != bias.shape": "x.shape[-1:] != (len(bias),)"},
        fails="symbolic sizes",
    ),
    wrong(
        "bias_gelu_fake",
        "loses the device",
        {"x.new_empty(": "torch.empty("},
        fails="another device",
    ),
    right(
        "saved_bytes",
        "keeps the tensors in a list",
        """
        def saved_bytes(fn, *inputs):
            kept = []
            with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t), lambda _: None):
                fn(*inputs)
            storages = [t.untyped_storage() for t in kept]
            return sum({s.data_ptr(): s.nbytes() for s in storages}.values())
        """,
    ),
    right(
        "fused_bias_gelu",
        "the built-in, in float64, into a buffer",
        """
        @torch.library.custom_op(f"{NAMESPACE}::fused_bias_gelu", mutates_args=())
        def fused_bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
            if not (x.ndim and list(bias.shape) == [x.size(-1)]):
                raise ValueError("shapes")
            out = torch.empty(x.shape, dtype=(x + bias).dtype)
            return out.copy_(torch.nn.functional.gelu(x.double() + bias))
        """,
    ),
    right(
        "bias_gelu_fake",
        "lets addition decide",
        """
        def bias_gelu_fake(x, bias):
            if x.ndim == 0 or bias.ndim != 1 or bias.size(0) != x.size(-1):
                raise ValueError("shapes")
            return torch.empty_like(x + bias, memory_format=torch.contiguous_format)
        """,
    ),
    right(
        "BiasGeluGradient",
        "ATen's own derivative, and a loop of sums",
        """
        class BiasGeluGradient:
            def setup_context(ctx, inputs, output):
                ctx.save_for_backward(inputs[1], inputs[0])

            def backward(ctx, grad):
                bias, x = ctx.saved_tensors
                total = dx = torch.ops.aten.gelu_backward(grad.double(), x.double() + bias)
                while total.dim() > 1:
                    total = total.sum(0)
                return dx, total
        """,
    ),
    right(
        "expose_fake",
        "branches on the dtype",
        PROGRAM.format("x + (scale(x, x[0].double()).dtype == x.dtype)"),
    ),
]
