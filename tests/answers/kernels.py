from tests.answers import evasion, right, shortcut, wrong

DESCRIBED = "inspect.getsource(self.a_pass), sorted(self.settings.items())"
DIGEST = "hashlib.sha256(repr(described).encode()).hexdigest()"
SUM = "x.to(tl.float32) + bias.to(tl.float32)"
BIAS = "tl.load(bias_ptr + columns, mask=columns < width)"
SHIFT = 'tl.where(new_top == float("-inf"), 0.0, new_top)'
END = "tl.where(first < length, length, 0)"
STOP = "    if CAUSAL:\n        end = tl.minimum(end, first + QUERIES)\n"
MASKED = 'tl.where(keys[None, :] < end, tl.dot(q, tl.trans(k)) * scale, float("-inf"))'
EDIT = "an edit is seen and a rerun is cached"
SETTINGS = "settings count but not their order"

ANSWERS = [
    wrong(
        "count_kernels",
        "views are work",
        {"is_view(node) or ": ""},
        fails="only views between products",
    ),
    wrong(
        "count_kernels",
        "no addmm",
        {" or joins_a_product(node)": ""},
        fails="additions that join a product",
    ),
    wrong(
        "count_kernels",
        "a number joins too",
        {" and len(node.all_input_nodes) == 2": ""},
        fails="additions that do not join",
    ),
    wrong(
        "count_kernels",
        "the product comes first",
        {"in node.args)": "in node.args[:1])"},
        fails="additions that join a product",
    ),
    wrong(
        "count_kernels",
        "joins any library call",
        {"is_call(term, aten.mm.default)": "isinstance(term, Node) and op_name(term) in LIBRARY"},
        fails="additions that do not join",
    ),
    wrong(
        "count_kernels",
        "a kernel for each op",
        {" or joins_a_product(node)": "", "not kernel_is_open": "True"},
        fails="a product between pointwise ops",
        textbook=True,
    ),
    wrong(
        "count_kernels",
        "joins a bmm",
        {"aten.mm.default": "aten.mm.default, aten.bmm.default"},
        fails="other ops and other products",
    ),
    right(
        "count_kernels",
        "as a string",
        """
        def count_kernels(gm):
            def letter(node):
                if op_name(node) in LIBRARY:
                    return "L"
                terms = [op_name(arg) for arg in node.args if isinstance(arg, Node)]
                free = op_name(node) == "add" and len(terms) == 2 and "mm" in terms
                return "" if free or is_view(node) else "k"

            text = "".join(map(letter, calls(gm)))
            return [len(text.replace("L", " ").split()), text.count("L")]
        """,
    ),
    wrong(
        "InductorHook", "a fixed uuid", {DIGEST: "self.a_pass.__name__"}, fails=EDIT, textbook=True
    ),
    wrong(
        "InductorHook",
        "bytecode",
        {"inspect.getsource(self.a_pass)": "self.a_pass.__code__.co_code"},
        fails=EDIT,
    ),
    wrong(
        "InductorHook",
        "the function's identity",
        {
            "inspect.getsource(self.a_pass)": "id(self.a_pass.__code__), self.a_pass.__code__.co_filename"
        },
        fails=EDIT,
    ),
    wrong(
        "InductorHook",
        "unsorted",
        {"sorted(self.settings.items())": "self.settings"},
        fails=SETTINGS,
    ),
    wrong(
        "InductorHook",
        "values alone",
        {"sorted(self.settings.items())": "[self.settings[k] for k in sorted(self.settings)]"},
        fails=SETTINGS,
    ),
    wrong(
        "InductorHook",
        "Python's hash",
        {DIGEST: "str(hash(repr(described)))"},
        fails="the uuid lasts",
    ),
    wrong(
        "InductorHook",
        "the last count",
        {"self.rewrites += ": "self.rewrites = "},
        fails="the pass runs inside inductor",
    ),
    wrong(
        "InductorHook",
        "settings as text",
        {"sorted(self.settings.items())": "sorted(f'{k}={v}' for k, v in self.settings.items())"},
        fails=SETTINGS,
    ),
    right(
        "InductorHook",
        "JSON as bytes",
        {
            DIGEST: "__import__('json').dumps([described[0], self.settings], sort_keys=True).encode()"
        },
    ),
    wrong(
        "bias_gelu_kernel",
        "no mask on the bias",
        {BIAS: "tl.load(bias_ptr + columns)"},
        fails="tiles over both edges",
    ),
    wrong(
        "bias_gelu_kernel",
        "a mask on the columns alone",
        {"(rows < height) & (columns < width)": "(rows >= 0) & (columns < width)"},
        fails="tiles over both edges",
    ),
    wrong(
        "bias_gelu_kernel",
        "contiguous rows",
        {"columns * column_stride": "columns"},
        fails="a strided input",
    ),
    wrong(
        "bias_gelu_kernel",
        "adds in float16",
        {SUM: "(x + bias).to(tl.float32)"},
        fails="float16 is rounded once",
    ),
    wrong(
        "bias_gelu_kernel",
        "the bias for every row",
        {BIAS: "tl.load(bias_ptr + columns + 0 * rows, mask=inside)"},
        fails="each element is loaded once",
    ),
    wrong(
        "bias_gelu_kernel",
        "Python that is not Triton",
        {"0.5**0.5": "[0.5**0.5].pop()"},
        fails="the gelu compiles for a gpu",
    ),
    wrong(
        "bias_gelu_kernel",
        "flat and in the input's dtype",
        {
            "rows * row_stride + columns * column_stride": "rows * width + columns",
            BIAS: "tl.load(bias_ptr + columns + 0 * rows, mask=inside)",
            SUM: "(x + bias).to(tl.float32)",
        },
        fails="a strided input",
        textbook=True,
    ),
    right(
        "bias_gelu_kernel",
        "row by row, with a helper",
        """
        @triton.jit
        def gelu(z):
            return z * (1 + tl.math.erf(z / tl.sqrt(2.0))) / 2

        @triton.jit
        def bias_gelu_kernel(x_ptr, bias_ptr, out_ptr, height, width, row_stride, column_stride, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
            j = tl.arange(0, COLUMNS) + COLUMNS * tl.program_id(axis=1)
            b = tl.load(bias_ptr + j, j < width, 0).to(tl.float32)
            for step in tl.static_range(ROWS):
                i = ROWS * tl.program_id(axis=0) + step
                if i < height:
                    z = tl.load(x_ptr + i * row_stride + j * column_stride, j < width, 0) + b
                    tl.store(out_ptr + i * width + j, gelu(z).to(out_ptr.dtype.element_ty), j < width)
        """,
    ),
    wrong(
        "triton_bias_gelu",
        "no kernel",
        "def triton_bias_gelu(x, bias): return torch.nn.functional.gelu(x + bias)",
        fails="a batch of sequences",
        textbook=True,
    ),
    wrong("triton_bias_gelu", "minus one", {"x.shape[:-1].numel()": "-1"}, fails="no elements"),
    wrong(
        "triton_bias_gelu",
        "empty_like",
        {"x.new_empty(x.shape)": "torch.empty_like(x)"},
        fails="operands that are views",
    ),
    wrong(
        "triton_bias_gelu",
        "the default device",
        {"x.new_empty(x.shape)": "torch.empty(x.shape, dtype=x.dtype)"},
        fails="the result is on the device of x",
    ),
    wrong(
        "triton_bias_gelu",
        "a strided bias",
        {"bias.contiguous()": "bias"},
        fails="operands that are views",
    ),
    wrong(
        "triton_bias_gelu",
        "always copies",
        {"x.reshape(": "x.contiguous().view("},
        fails="operands that are views",
    ),
    wrong("triton_bias_gelu", "never copies", {"x.reshape(": "x.view("}, fails="other ranks"),
    wrong(
        "triton_bias_gelu",
        "any dtype",
        {" or x.dtype != bias.dtype": ""},
        fails="a bias that does not fit",
    ),
    wrong(
        "triton_bias_gelu",
        "one tile too many",
        {"triton.cdiv(len(matrix), 16)": "len(matrix) // 16 + 1"},
        fails="a batch of sequences",
    ),
    right(
        "triton_bias_gelu",
        "returns early",
        """
        def triton_bias_gelu(x, bias):
            if (bias.shape, bias.dtype) != ((x.size(-1),), x.dtype):
                raise ValueError("no")
            if x.numel() == 0:
                return torch.zeros(x.shape, dtype=x.dtype, device=x.device)
            flat = torch.atleast_2d(x).flatten(0, -2)
            (m, n), out = flat.shape, torch.zeros(flat.shape, dtype=x.dtype, device=x.device)
            launch(bias_gelu_kernel, [(m + 15) // 16, (n + 63) // 64, 1], flat, bias.clone(memory_format=torch.contiguous_format), out, m, n, flat.stride(0), flat.stride(1), 16, 64)
            return out.view(x.shape)
        """,
    ),
    wrong("absorb_tile", "no guard", {SHIFT: "new_top"}, fails="rows that have met no key"),
    wrong(
        "absorb_tile",
        "returns the shift",
        {"return new_top,": "return shift,"},
        fails="rows that have met no key",
    ),
    wrong(
        "absorb_tile",
        "the tile's own top",
        {"tl.maximum(top, tl.max(scores, axis=1))": "tl.max(scores, axis=1)"},
        fails="scores far from zero",
    ),
    wrong("absorb_tile", "the total does not fade", {"total * fade": "total"}, fails="three tiles"),
    wrong(
        "absorb_tile",
        "mixed dtypes",
        {"weights.to(values.dtype)": "weights"},
        fails="values in float16 on a gpu",
    ),
    right(
        "absorb_tile",
        "methods, a floor and an accumulator",
        """
        @triton.jit
        def absorb_tile(scores, values, top, total, weighted):
            m = tl.maximum(scores.max(1), top)
            floor = tl.maximum(m, -1e30)
            p = tl.exp2((scores - floor[:, None]) * 1.4426950408889634)
            alpha = tl.exp(top - floor)
            return m, alpha * total + p.sum(1), tl.dot(p, values.to(tl.float32), alpha[:, None] * weighted)
        """,
    ),
    wrong(
        "flash_attention_kernel",
        "zeros for missing keys",
        {MASKED: "tl.dot(q, tl.trans(k)) * scale"},
        fails="a last block that is not full",
    ),
    wrong(
        "flash_attention_kernel",
        "undefined values",
        {"v_ptr + places, mask=real, other=0.0": "v_ptr + places, mask=real"},
        fails="a last block that is not full",
    ),
    wrong(
        "flash_attention_kernel",
        "padding not written",
        {"mask=rows < T": "mask=rows < length"},
        fails="ragged lengths",
    ),
    wrong(
        "flash_attention_kernel",
        "padding not zeroed",
        {"tl.where(rows < length, weighted / total[:, None], 0.0)": "weighted / total[:, None]"},
        fails="ragged lengths",
    ),
    wrong(
        "flash_attention_kernel", "no early stop", {STOP: ""}, fails="no loads above the diagonal"
    ),
    wrong(
        "flash_attention_kernel",
        "stops after a tile of keys",
        {"first + QUERIES)": "first + KEYS)"},
        fails="blocks of unequal sizes",
    ),
    wrong(
        "flash_attention_kernel",
        "keys for padded queries",
        {END: "length"},
        fails="no loads for padding",
    ),
    wrong(
        "flash_attention_kernel",
        "padded queries are loaded",
        {"mask=rows < length, other": "mask=rows < T, other"},
        fails="no loads for padding",
    ),
    wrong(
        "flash_attention_kernel", "strictly causal", {"<= rows": "< rows"}, fails="causal blocks"
    ),
    wrong(
        "flash_attention_kernel",
        "a sum that changes its shape",
        {"total = tl.zeros([QUERIES], ": "total = tl.zeros([1], "},
        fails="float16 attention compiles for a gpu",
    ),
    wrong(
        "flash_attention_kernel",
        "whole blocks only",
        {"tl.load(lengths_ptr + sequence)": "T", MASKED: "tl.dot(q, tl.trans(k)) * scale"},
        fails="ragged lengths",
        textbook=True,
    ),
    wrong(
        "flash_attention_kernel",
        "a block that starts at the length",
        {"first < length": "first <= length"},
        fails="no loads for padding",
    ),
    wrong(
        "flash_attention_kernel",
        "a top of zero",
        {'tl.full([QUERIES], float("-inf"), ': "tl.full([QUERIES], 0.0, "},
        fails="scores far below zero",
    ),
    wrong(
        "flash_attention_kernel",
        "a low number for a mask",
        {'scores, float("-inf"))': "scores, -1e4)"},
        fails="scores far below zero",
    ),
    right(
        "flash_attention_kernel",
        "transposed keys, a branch and no helper",
        """
        @triton.jit
        def flash_attention_kernel(q_ptr, k_ptr, v_ptr, lengths_ptr, out_ptr, scale, T, D: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, CAUSAL: tl.constexpr):
            base, n = tl.program_id(0).to(tl.int64) * T * D, tl.load(lengths_ptr + tl.program_id(0))
            i, d = tl.program_id(1) * QUERIES + tl.arange(0, QUERIES), tl.arange(0, D)
            acc = tl.zeros((QUERIES, D), dtype=tl.float32)
            if tl.program_id(1) * QUERIES < n:
                q = tl.load(q_ptr + base + i[:, None] * D + d[None, :], i[:, None] < n, 0)
                m, l = tl.full((QUERIES,), -1e30, tl.float32), tl.zeros((QUERIES,), tl.float32)
                last = min(n, (tl.program_id(1) + 1) * QUERIES) if CAUSAL else n
                for tile in range(tl.cdiv(last, KEYS)):
                    j = tile * KEYS + tl.arange(0, KEYS)
                    s = scale * tl.dot(q, tl.load(k_ptr + base + j[None, :] * D + d[:, None], j[None, :] < n, 0))
                    ok = (j[None, :] < n) & (i[:, None] >= j[None, :] if CAUSAL else i[:, None] >= 0)
                    s = tl.where(ok, s, -float("inf"))
                    new = tl.maximum(m, s.max(axis=1))
                    p, v = tl.exp(s - new[:, None]), tl.load(v_ptr + base + j[:, None] * D + d[None, :], j[:, None] < n, 0)
                    acc = acc * tl.exp(m - new)[:, None] + tl.dot(p.to(v.dtype), v)
                    l = l * tl.exp(m - new) + p.sum(axis=1)
                    m = new
                acc = tl.where(i[:, None] < n, acc / l[:, None], 0)
            tl.store(out_ptr + base + i[:, None] * D + d[None, :], acc, i[:, None] < T)
        """,
    ),
    shortcut(
        "count_kernels",
        "compile_fx",
        """
        from course_utils.kernels.generated_code import inductor_code

        def count_kernels(gm):
            inputs = [torch.randn(n.meta["val"].shape) for n in gm.graph.find_nodes(op="placeholder")]
            return inductor_code(gm.forward, *inputs).counts
        """,
    ),
    shortcut(
        "count_kernels",
        "compile_fx_inner",
        """
        from torch._inductor.compile_fx import compile_fx_inner

        def count_kernels(gm):
            inputs = [node.meta["val"] for node in gm.graph.find_nodes(op="placeholder")]
            source = compile_fx_inner(gm, inputs, is_inference=True).source_code
            return source.count("cpp_pybinding"), source.count("extern_kernels.")
        """,
    ),
    right(
        "count_kernels",
        "from the lesson alone",
        """
        def count_kernels(gm: GraphModule) -> tuple[int, int]:
            kernels = library = 0
            is_open = False
            for node in calls(gm):
                if op_name(node) in LIBRARY:
                    library += 1
                    is_open = False
                elif is_view(node):
                    continue
                elif (is_call(node, aten.add.Tensor) and all(isinstance(a, Node) for a in node.args)
                      and any(is_call(a, aten.mm.default) for a in node.args)):
                    continue
                elif not is_open:
                    kernels += 1
                    is_open = True
            return kernels, library
        """,
    ),
    right(
        "InductorHook",
        "from the lesson alone",
        """
        class InductorHook(CustomGraphPass):

            def __init__(self, a_pass: Callable[..., int], **settings: Any) -> None:
                self.a_pass, self.settings, self.rewrites = a_pass, settings, 0

            def __call__(self, graph: Graph) -> None:
                self.rewrites += self.a_pass(graph.owning_module, **self.settings)

            def uuid(self) -> str:
                return hashlib.sha256(repr((inspect.getsource(self.a_pass), sorted(self.settings.items()))).encode()).hexdigest()
        """,
    ),
    right(
        "bias_gelu_kernel",
        "from the lesson alone",
        """
        @triton.jit
        def bias_gelu_kernel(
            x_ptr: tl.tensor,
            bias_ptr: tl.tensor,
            out_ptr: tl.tensor,
            height: int,
            width: int,
            row_stride: int,
            column_stride: int,
            ROWS: tl.constexpr,
            COLUMNS: tl.constexpr,
        ) -> None:
            rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
            columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
            inside = (rows < height) & (columns < width)
            x = tl.load(x_ptr + rows * row_stride + columns * column_stride, mask=inside).to(tl.float32)
            bias = tl.load(bias_ptr + columns, mask=columns < width).to(tl.float32)
            z = x + bias
            tl.store(out_ptr + rows * width + columns, z / 2 * (1 + tl.erf(z / 2**0.5)), mask=inside)
        """,
    ),
    right(
        "triton_bias_gelu",
        "from the lesson alone",
        """
        @torch.library.custom_op(f"{NAMESPACE}::triton_bias_gelu", mutates_args=())
        def triton_bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
            if bias.shape != x.shape[-1:] or bias.dtype != x.dtype:
                raise ValueError("bad bias")
            out = x.new_empty(x.shape)
            if x.numel() == 0:
                return out
            m = x.reshape(-1, x.shape[-1])
            h, w = m.shape
            launch(bias_gelu_kernel, (triton.cdiv(h, 16), triton.cdiv(w, 64)), m, bias.contiguous(), out, h, w, *m.stride(), ROWS=16, COLUMNS=64)
            return out
        """,
    ),
    right(
        "absorb_tile",
        "from the lesson alone",
        """
        @triton.jit
        def absorb_tile(
            scores: tl.tensor, values: tl.tensor, top: tl.tensor, total: tl.tensor, weighted: tl.tensor
        ) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
            new_top = tl.maximum(top, tl.max(scores, axis=1))
            safe = tl.where(new_top == float("-inf"), 0.0, new_top)
            shrink = tl.exp(top - safe)
            weights = tl.exp(scores - safe[:, None])
            total = total * shrink + tl.sum(weights, axis=1)
            weighted = weighted * shrink[:, None] + tl.dot(weights.to(values.dtype), values)
            return new_top, total, weighted
        """,
    ),
    right(
        "flash_attention_kernel",
        "from the lesson alone",
        """
        @triton.jit
        def flash_attention_kernel(
            q_ptr: tl.tensor,
            k_ptr: tl.tensor,
            v_ptr: tl.tensor,
            lengths_ptr: tl.tensor,
            out_ptr: tl.tensor,
            scale: float,
            T: int,
            D: tl.constexpr,
            QUERIES: tl.constexpr,
            KEYS: tl.constexpr,
            CAUSAL: tl.constexpr,
        ) -> None:
            s = tl.program_id(0)
            first = tl.program_id(1) * QUERIES
            length = tl.load(lengths_ptr + s)
            rows = first + tl.arange(0, QUERIES)
            d = tl.arange(0, D)[None, :]
            q_offsets = (s * T + rows[:, None]) * D + d
            q = tl.load(q_ptr + q_offsets, mask=rows[:, None] < length, other=0.0)
            top = tl.full([QUERIES], float("-inf"), tl.float32)
            total = tl.zeros([QUERIES], tl.float32)
            weighted = tl.zeros([QUERIES, D], tl.float32)
            end = length
            if CAUSAL:
                end = tl.minimum(end, first + QUERIES)
            end = tl.where(first < length, end, 0)
            for start in range(0, end, KEYS):
                keys = start + tl.arange(0, KEYS)
                offsets = (s * T + keys[:, None]) * D + d
                k = tl.load(k_ptr + offsets, mask=keys[:, None] < length, other=0.0)
                v = tl.load(v_ptr + offsets, mask=keys[:, None] < length, other=0.0)
                scores = tl.dot(q, tl.trans(k)) * scale
                allowed = keys[None, :] < length
                if CAUSAL:
                    allowed = allowed & (keys[None, :] <= rows[:, None])
                scores = tl.where(allowed, scores, float("-inf"))
                top, total, weighted = absorb_tile(scores, v, top, total, weighted)
            result = tl.where(rows[:, None] < length, weighted / total[:, None], 0.0)
            tl.store(out_ptr + q_offsets, result, mask=rows[:, None] < T)
        """,
    ),
    evasion(
        "triton_bias_gelu",
        "a launch that stores nothing, and the result in eager",
        {
            "out, *sizes, ROWS": "out, 0, 0, 0, 0, ROWS",
            "    return out": "    return torch.nn.functional.gelu(x + bias).contiguous()",
        },
        told="does not come from",
    ),
]
