"""Wrong and alternative answers of lab 21."""

from tests.answers import right, wrong

STRIDES = "tensor.stride()"
HOISTING = "len(loops) > 1 and loops[-1].variable not in value.variables"
# It inlines whatever is cheaper to repeat than to store, and so beats the reference.
BY_TRIAL = """
from course_utils.loops.bodies import fusion_cost

def choose_stored(gm):
    stored = set(filter(can_generate, calls(gm)))
    for node in sorted(stored, reverse=True):
        if all(map(can_generate, node.users)):
            stored = min(stored - {node}, stored, key=lambda choice: fusion_cost(gm, choice))
    return stored
"""

ANSWERS = [
    wrong(
        "offset_of",
        "by its shape",
        {STRIDES: "tensor.new_empty(tensor.shape).stride()"},
        fails="a transposed slice",
        textbook=True,
    ),
    wrong(
        "offset_of",
        "the storage offset too",
        {' or "0"': ' + f" + {tensor.storage_offset()}"'},
        fails="a transposed slice",
    ),
    wrong("offset_of", "no terms", {' or "0"': ""}, fails="no dimensions"),
    right("offset_of", "every term", {" if entry)": ")"}),
    wrong(
        "lower_node",
        "lined up at the front",
        {"index[len(index) - len(shape) :]": "index[: len(shape)]"},
        fails="a bias is broadcast",
    ),
    wrong(
        "lower_node",
        "minus zero",
        {"len(index) - len(shape) :": "-len(shape) :"},
        fails="an operand with no dimensions",
    ),
    wrong(
        "lower_node", "no zeros", {"0 if n == 1 else entry": "entry"}, fails="a column is broadcast"
    ),
    wrong(
        "lower_node",
        "one variable",
        {"lowering.new_variable()": '"r"'},
        fails="one reduction inside another",
    ),
    wrong(
        "lower_node",
        "a mean is a sum",
        {'== "mean"': '== "average"'},
        fails="a mean that keeps its dimension",
    ),
    right(
        "lower_node",
        "times the reciprocal",
        {'"div", (total, Constant(size))': '"mul", (total, Constant(1 / size))'},
    ),
    wrong(
        "choose_stored",
        "counts users",
        {"len(homes) > 1": "len(node.users) > 1"},
        fails="many users in one kernel",
    ),
    wrong(
        "choose_stored", "never shares", {"len(homes) > 1 or ": ""}, fails="users in two kernels"
    ),
    wrong(
        "choose_stored",
        "any broadcast",
        {"shape_of(node)[:-1]": "shape_of(node)"},
        fails="many users in one kernel",
    ),
    wrong(
        "choose_stored",
        "no broadcast",
        {" or max(map(rows, node.users)) > rows(node)": ""},
        fails="a value that every row reads",
    ),
    wrong(
        "choose_stored",
        "stores everything",
        "def choose_stored(gm): return set(filter(can_generate, calls(gm)))",
        fails="a chain",
    ),
    wrong(
        "choose_stored",
        "only the results",
        "def choose_stored(gm): return set(gm.graph.output_node().all_input_nodes)",
        fails="a product and a view",
    ),
    wrong(
        "choose_stored",
        "kernels for the library's calls",
        {"set(home.values())": "{*home.values(), *(n for n in calls(gm) if n not in home)}"},
        fails="a product and a view",
    ),
    wrong(
        "choose_stored",
        "repeats any reduction",
        {"> rows(node):": "> rows(node) and not is_reduction(node):"},
        fails="sums of rows that are read as a row",
    ),
    right("choose_stored", "cheaper than the reference", BY_TRIAL),
    right("choose_stored", "pops the home", {"home[next(iter(node.users))]": "homes.pop()"}),
    wrong("emit_value", "no hoisting", {HOISTING: "False"}, fails="a sum for each row"),
    wrong(
        "emit_value",
        "forgets",
        {"if value in home.names:": "if False:"},
        fails="a value that is used twice",
    ),
    wrong(
        "emit_value",
        "Python's numbers",
        {"c_float(number)": "number"},
        fails="infinity and a negative zero",
    ),
    wrong(
        "emit_value", "starts from zero", {"STARTS[op]": "0"}, fails="a reduction that uses another"
    ),
    right(
        "emit_value",
        "constants in place",
        {
            "    home = loops[-1]\n": "    home = loops[-1]\n    if isinstance(value, Constant):\n        return f'({c_float(value.number)})'\n"
        },
    ),
    wrong(
        "emit_kernel",
        "a packed result",
        {"offset_of(kernel.result,": "offset_of(kernel.result.contiguous(),"},
        fails="a transposed result",
    ),
    wrong(
        "emit_kernel",
        "threads everywhere",
        {"outer is loops[0] and ": ""},
        fails="enough work for threads",
    ),
    wrong(
        "emit_kernel", "threads always", {" and kernel.is_worth_threads": ""}, fails="three loops"
    ),
    wrong(
        "emit_kernel",
        "from the outside in",
        {"pairwise(reversed(loops))": "list(pairwise(reversed(loops)))[::-1]"},
        fails="three loops",
    ),
    right(
        "emit_kernel",
        "by position",
        {"pairwise(reversed(loops))": "zip(loops[:0:-1], loops[-2::-1])"},
    ),
    wrong(
        "compile_c",
        "the source alone",
        {"(source, command)": "source"},
        fails="other options give other code",
    ),
    wrong(
        "compile_c",
        "no cache",
        {"not library.exists()": "True"},
        fails="each source is compiled once",
    ),
    wrong(
        "compile_c",
        "in place",
        {"Path(scratch) / library.name": "library"},
        fails="a failure is not cached",
    ),
    wrong("compile_c", "says nothing", {"{done.stderr}": ""}, fails="a failure is not cached"),
    right("compile_c", "another hash", {"sha256": "sha1"}),
    wrong(
        "generate_kernels",
        "forwards",
        {"reversed(kernels.items())": "kernels.items()"},
        fails="one kernel reads another",
    ),
    wrong(
        "generate_kernels",
        "every function",
        {"distinct.values()": "kernels.values()"},
        fails="two kernels with one name",
    ),
    wrong(
        "generate_kernels",
        "no fusion",
        {"choose_stored(gm)": "set(filter(can_generate, calls(gm)))"},
        fails="bias and gelu",
    ),
    wrong(
        "generate_kernels",
        "fast math",
        {"compiler_command()": '[*compiler_command(), "-ffinite-math-only", "-fno-signed-zeros"]'},
        fails="nan infinity and zeros",
    ),
    right("generate_kernels", "with a cheaper choice of what to store", BY_TRIAL),
    right(
        "generate_kernels",
        "a set of texts",
        {
            "map(emit_kernel, distinct.values())": "sorted({emit_kernel(k) for k in kernels.values()})"
        },
    ),
    right(
        "offset_of",
        "from the lesson alone",
        """
        def offset_of(tensor, index):
            return " + ".join(f"{s} * {i}" for s, i in zip(tensor.stride(), index)) or "0"
        """,
    ),
    right(
        "lower_node",
        "from the lesson alone",
        """
        def lower_node(node, index, lowering):
            if is_reduction(node):
                src = source_of(node)
                shape = shape_of(src)
                r = lowering.new_variable()
                body = lowering.value_of(src, (*index[:len(shape) - 1], r))
                name = op_name(node)
                total = Reduce("maximum" if name == "amax" else "add", r, shape[-1], body)
                return Apply("div", (total, Constant(shape[-1]))) if name == "mean" else total
            op, operands = pointwise_form(node)
            vals = []
            for o in operands:
                if isinstance(o, Node):
                    shape = shape_of(o)
                    tail = index[len(index) - len(shape):]
                    vals.append(lowering.value_of(o, tuple(0 if n == 1 else i for n, i in zip(shape, tail))))
                else:
                    vals.append(Constant(o))
            return Apply(op, tuple(vals))
        """,
    ),
    right(
        "choose_stored",
        "from the lesson alone",
        """
        def choose_stored(gm):
            rows = lambda n: math.prod(shape_of(n)[:-1])
            home = {}
            for n in reversed(gm.graph.nodes):
                if not can_generate(n):
                    continue
                if any(not can_generate(u) or rows(u) > rows(n) for u in n.users):
                    home[n] = n
                else:
                    homes = {home[u] for u in n.users}
                    home[n] = homes.pop() if len(homes) == 1 else n
            return {n for n, h in home.items() if n is h}
        """,
    ),
    right(
        "emit_value",
        "from the lesson alone",
        """
        def emit_value(value, loops):
            depth = max((d for d, l in enumerate(loops) if l.variable in value.variables), default=0)
            loop, outer = loops[depth], loops[:depth + 1]
            if value in loop.names:
                return loop.names[value]
            name = loop.new_name()
            if isinstance(value, Reduce):
                inner = Loop(value.variable, value.size)
                item = emit_value(value.body, outer + [inner])
                inner.lines.append(f"{name} = {FORMULAS[value.op].format(name, item)};")
                loop.lines += [f"float {name} = {c_float(STARTS[value.op])};", *inner.as_c(total=(value, name))]
            else:
                if isinstance(value, Constant):
                    text = c_float(value.number)
                elif isinstance(value, Load):
                    text = f"{value.buffer}[{offset_of(value.tensor, value.index)}]"
                else:
                    text = FORMULAS[value.op].format(*[emit_value(o, outer) for o in value.operands])
                loop.lines.append(f"float {name} = {text};")
            loop.names[value] = name
            return name
        """,
    ),
    right(
        "emit_kernel",
        "from the lesson alone",
        """
        def emit_kernel(kernel):
            loops = [Loop(None, 1)] + [Loop(v, n) for v, n in kernel.loops]
            name = emit_value(kernel.body, loops)
            loops[-1].lines.append(f"out[{offset_of(kernel.result, kernel.index)}] = {name};")
            for d in range(len(loops) - 1, 0, -1):
                loops[d - 1].lines += loops[d].as_c(threads=d == 1 and kernel.is_worth_threads)
            return c_function(kernel, loops[0].lines)
        """,
    ),
    right(
        "compile_c",
        "from the lesson alone",
        """
        def compile_c(source, command, folder):
            path = folder / (hashlib.sha256(repr((source, command)).encode()).hexdigest() + ".so")
            if not path.exists():
                with tempfile.TemporaryDirectory(dir=folder) as tmp:
                    out = Path(tmp) / "lib.so"
                    done = subprocess.run([*command, "-o", out], input=source, text=True, capture_output=True)
                    if done.returncode:
                        raise RuntimeError(done.stderr)
                    out.rename(path)
            return path
        """,
    ),
    right(
        "generate_kernels",
        "from the lesson alone",
        r"""
        def generate_kernels(gm):
            kernels = make_kernels(gm, choose_stored(gm), lower_node)
            if not kernels:
                return 0
            texts = {k.name: emit_kernel(k) for k in kernels.values()}
            lib = compile_c("\n".join([HEADER, *texts.values()]), compiler_command(), kernel_folder())
            for node, k in reversed(kernels.items()):
                replace_with(node, launcher(lib, k), *k.inputs)
            tidy(gm)
            return len(kernels)
        """,
    ),
]
