from tests.answers import costly, right, wrong

STORE = "ADDS ? SUMS({r}, {v}) + total_{r}_{v} : total_{r}_{v};"

THREE_LOOPS = """
def write_tile(rows, vectors):
    places = list(product(range(rows), range(vectors)))
    start = "".join(f"if (!ADDS) SUMS({r}, {v}) = (Vector){{0}};" for r, v in places)
    step = "".join(f"SUMS({r}, {v}) += LEFT({r}) * RIGHT({v});" for r, v in places)
    return start + "FOR_EACH_STEP {" + step + "}"
"""

# Tiles of any shape, and tasks that share the rows out evenly. It beats the reference.
A_FINER_ESTIMATE = """
def choose_blocking(sizes, processor):
    from course_utils.labs.products.simulator import cycles_of_a_step

    rows, depth, columns, batches = sizes

    def step(height, vectors):
        return cycles_of_a_step(height, vectors, processor.registers)

    def across(tile):
        height, vectors = tile
        return parts(columns, vectors * processor.lanes) * (step(*tile) + 0.5) / height

    tile_rows, vectors = min(product(range(8, 0, -1), range(1, 5)), key=across)
    width = vectors * processor.lanes

    def time(task):
        height, panels = task
        tiles = parts(height, tile_rows)
        low, higher = divmod(height, tiles)
        steps = (tiles - higher) * step(low, vectors) + higher * step(low + 1, vectors)
        fits = 4 * (height + 2 * width) * CHUNK + 4 * height * panels * width < processor.cache
        fetched = panels * width + height * (1 if fits else panels)
        steps += tiles * (20 + tile_rows * vectors) / CHUNK
        tasks = batches * parts(rows, height) * parts(columns, panels * width)
        return parts(tasks, processor.threads) * (depth * (panels * steps + fetched / 4) + 25 * height)

    tasks = product({parts(rows, n) for n in range(1, 129)}, range(1, 33))
    return Blocking(tile_rows, vectors, *min(
        ((h, n) for h, n in tasks if h * n * width <= MAX_SUMS), key=time
    ))
"""


def always(blocking):
    return f"def choose_blocking(sizes, processor):\n    return {blocking}"


ANSWERS = [
    wrong(
        "write_tile", "three loops", THREE_LOOPS, fails="each operand is loaded once", textbook=True
    ),
    wrong(
        "write_tile",
        "the panel is loaded for each row",
        {"* right_{v};": "* RIGHT({v});"},
        fails="each operand is loaded once",
    ),
    wrong("write_tile", "totals with no value", {" = {{0}};": ";"}, fails="the first chunk"),
    wrong("write_tile", "never adds", {STORE: "total_{r}_{v};"}, fails="a later chunk"),
    wrong(
        "write_tile",
        "junk times zero",
        {STORE: "(float)ADDS * SUMS({r}, {v}) + total_{r}_{v};"},
        fails="the first chunk",
    ),
    wrong(
        "write_tile",
        "totals start from the sums",
        {"= {{0}};": "= ADDS ? SUMS({r}, {v}) : (Vector){{0}};", STORE: "total_{r}_{v};"},
        fails="small terms and a large sum",
    ),
    wrong(
        "write_tile",
        "far outside the panel",
        {"RIGHT({v})": "RIGHT({v + 10**9})"},
        fails="the first chunk",
    ),
    wrong(
        "write_tile",
        "a loop that never ends",
        {'lines.append("}")': 'lines.append("} while (1);")'},
        fails="the first chunk",
    ),
    right(
        "write_tile",
        "a branch around the stores, and a comment",
        {
            '"SUMS({r}, {v}) = ' + STORE: '"if (!ADDS) SUMS({r}, {v}) = (Vector){{0}};'
            "SUMS({r}, {v}) += total_{r}_{v};  // for sums[{r}]"
        },
    ),
    wrong(
        "pack_panels",
        "no padding",
        {"terms.view(padded": "terms.view(right"},
        fails="a last panel that is not full",
    ),
    wrong(
        "pack_panels",
        "a panel too many",
        {"parts(columns, width)": "columns // width + 1"},
        fails="three whole panels",
    ),
    wrong(
        "pack_panels",
        "pads dimension 1",
        {"len(right.shape) - 1": "1"},
        fails="a batch of matrices",
    ),
    wrong(
        "pack_panels",
        "needs numbers",
        {"parts(columns, width)": "len(range(0, columns, width))"},
        fails="sizes that are symbols",
    ),
    right(
        "pack_panels",
        "a reshape and a permute",
        """
        def pack_panels(right, width):
            *batch, depth, columns = right.shape
            n = len(batch)
            padded = terms.pad(right, {n + 1: (0, -columns % width)})
            split = terms.reshape(padded, [*batch, depth, (columns + width - 1) // width, width])
            return terms.permute(split, [*range(n), n + 1, n, n + 2])
        """,
    ),
    wrong(
        "choose_blocking", "one task", always("Blocking(6, 2, 999, 99)"), fails="a large product"
    ),
    wrong(
        "choose_blocking", "a tall tile", always("Blocking(14, 1, 28, 4)"), fails="a large product"
    ),
    wrong(
        "choose_blocking",
        "wider panels for few rows",
        always("Blocking(6, 2, 48, 2) if sizes.rows > 2 else Blocking(2, 4, 2, 2)"),
        fails="a large product",
    ),
    wrong(
        "choose_blocking",
        "asks the simulator",
        """
        def choose_blocking(sizes, processor):
            from course_utils.labs.products.simulator import cycles

            candidates = [Blocking(6, 2, rows, 2) for rows in (24, 48, 96)]
            return min(candidates, key=lambda each: cycles(sizes, each, processor))
        """,
        fails="a large product",
    ),
    costly("choose_blocking", "one size", always("Blocking(4, 2, 64, 4)"), earns=(0, 0)),
    costly("choose_blocking", "a better size", always("Blocking(6, 2, 48, 3)"), earns=(0.2, 0.6)),
    costly("choose_blocking", "no threads", {"processor.threads": "1"}, earns=(0.1, 0.6)),
    right("choose_blocking", "a finer estimate", A_FINER_ESTIMATE),
    wrong(
        "end_of_epilogue",
        "a chain of single users",
        """
        def end_of_epilogue(start, users):
            while len(users[start]) == 1 and users[start][0].is_one_to_one:
                start = users[start][0]
            return start
        """,
        fails="paths that meet again",
        textbook=True,
    ),
    wrong(
        "end_of_epilogue",
        "forgets other users",
        {"not waiting and ": ""},
        fails="a value that two results need",
    ),
    wrong(
        "end_of_epilogue",
        "ends at a view",
        {" and not term.is_view": ""},
        fails="views in the middle and at the end",
    ),
    wrong(
        "end_of_epilogue",
        "trusts the flag",
        {" or count(term.shape) != count(start.shape)": ""},
        fails="a product that is broadcast",
    ),
    wrong(
        "end_of_epilogue",
        "trusts the count",
        {"not term.is_one_to_one or ": "not users[term] or "},
        fails="one row in every row",
    ),
    right(
        "end_of_epilogue",
        "by the definition",
        """
        def end_of_epilogue(start, users):
            def reached(term, stop):
                found = {term}
                for user in users[term] if term is not stop else ():
                    found |= reached(user, stop)
                return found

            def fits(term):
                return term.is_one_to_one and count(term.shape) == count(start.shape)

            later = (term for term in reached(start, None) if not term.is_view)
            ends = (end for end in later if all(map(fits, reached(start, end) - {start})))
            return max(ends, key=lambda term: term.number)
        """,
    ),
    wrong("window_rows", "no dilation", {"t * d": "t"}, fails="stride and dilation"),
    wrong(
        "window_rows",
        "groups that take turns",
        {"group * window[-1] + channel": "channel * groups + group"},
        fails="three groups",
    ),
    wrong("window_rows", "images only", {"len(pixels)": "2"}, fails="one dimension of space"),
    wrong(
        "window_rows",
        "a copy",
        {"return terms.view(": "return terms.kept(terms.view(", "], index_of)": "], index_of))"},
        fails="a plain convolution",
    ),
    right(
        "window_rows",
        "the channels are split first",
        {
            "group * window[-1] + channel": "group, channel",
            "view(image,": "view(terms.reshape(image, [*image.shape[:-1], groups, window[-1]]),",
        },
    ),
]
