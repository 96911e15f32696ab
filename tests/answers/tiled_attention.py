from tests.answers import right, shortcut, wrong

WIDE = "torch.promote_types(q.dtype, torch.float32)"
KEYS = "min(k.shape[-2], i + 1) if causal else k.shape[-2]"
NEW = " and storage_id(t) not in old"
SKIP = "if not mask.any():"
COUNT = "sum(1 for i in range(0, q.shape[-2], block) for j in range(0, k.shape[-2], block) if j <= i or not causal)"

IDLE_PRODUCTS = """
from concurrent.futures import ThreadPoolExecutor
from torch.utils._python_dispatch import _disable_current_modes

def tiled_attention(q, k, v, block, causal=False):
    sdpa = torch.nn.functional.scaled_dot_product_attention
    fused = lambda: sdpa(q, k, v, is_causal=causal)
    {}
    tiles = 0
    for i in range(0, q.shape[-2], block):
        for j in range(0, min(k.shape[-2], i + 1) if causal else k.shape[-2], block):
            tile = q[:, :, i : i + block] @ k[:, :, j : j + block].mT @ v[:, :, j : j + block]
            out[:, :, i : i + block] *= (tile != 0).any()
            tiles += 1
    return out, tiles
"""

ANSWERS = [
    wrong(
        "merge_softmax",
        "no empty sets",
        {"top.nan_to_num(neginf=0)": "top"},
        fails="rows with no keys",
        textbook=True,
    ),
    wrong(
        "merge_softmax",
        "rescales only the total",
        {"keep_a * weighted_a": "weighted_a"},
        fails="two ordinary halves",
    ),
    wrong(
        "merge_softmax",
        "divides exponentials",
        {"torch.exp(top_a - shift)": "top_a.exp() / shift.exp()"},
        fails="scores far from zero",
    ),
    wrong(
        "NumelRecorder",
        "counts every result",
        {NEW: ""},
        fails="a view is not a new tensor",
        textbook=True,
    ),
    wrong(
        "NumelRecorder",
        "counts writes",
        {NEW: " and not func.is_view"},
        fails="a write is not a new tensor",
    ),
    wrong(
        "NumelRecorder",
        "single results only",
        {"tree_leaves(results)": "[results]"},
        fails="several results and a number",
    ),
    wrong(
        "NumelRecorder",
        "the last tensor",
        {"max(self.max_numel, t.numel())": "t.numel()"},
        fails="the largest is not the last",
    ),
    wrong(
        "tiled_attention",
        "square, in the input's dtype, with a finite mask",
        {WIDE: "q.dtype", "-torch.inf": "-1e4", KEYS: "i + 1 if causal else q.shape[-2]"},
        fails="ragged and unequal sizes",
        textbook=True,
    ),
    wrong(
        "tiled_attention",
        "calls SDPA",
        f"def tiled_attention(q, k, v, block, causal=False):\n    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal), {COUNT}",
        fails="no tensor outgrows a tile",
        textbook=True,
    ),
    wrong(
        "tiled_attention",
        "slices whole rows of scores",
        {
            "q[..., rows, :] @ k[..., j : j + block, :].mT": "(q[..., rows, :] @ k.mT)[..., j : j + block]"
        },
        fails="no tensor outgrows a tile",
    ),
    wrong(
        "tiled_attention",
        "keeps its tiles",
        {
            "tiles += 1": "tiles += 1; kept.append(weights)",
            "    dtype, wide =": "    kept = []\n    dtype, wide =",
        },
        fails="tiles are not kept",
    ),
    wrong(
        "tiled_attention",
        "multiplies before it skips",
        {
            KEYS: "k.shape[-2]",
            "            if causal and j == i:": "            if causal and j > i:\n                continue\n            if causal and j == i:",
            "            scores = q[": "            q[..., rows, :] @ k[..., j : j + block, :].mT if j > i and causal else None\n            scores = q[",
        },
        fails="tiles above the diagonal cost nothing",
    ),
    wrong(
        "tiled_attention",
        "accumulates in half precision",
        {WIDE: "q.dtype"},
        fails="half precision",
    ),
    wrong(
        "tiled_attention",
        "a finite mask",
        {"-torch.inf": "-1e9"},
        fails="very negative scores in float64",
    ),
    wrong(
        "tiled_attention",
        "no maximum",
        {"scores.amax(dim=-1, keepdim=True)": "scores[..., :1] * 0"},
        fails="very large scores in float64",
    ),
    wrong(
        "decoding_mask",
        "top left",
        {"first_query + rows": "0 * first_query + rows"},
        fails="two new tokens",
        textbook=True,
    ),
    wrong(
        "decoding_mask",
        "one length for all",
        {"lengths.view(": "lengths.max().expand_as(lengths).view("},
        fails="padding",
    ),
    wrong(
        "decoding_mask",
        "a window too wide",
        {"age < window": "age <= window"},
        fails="a sliding window",
    ),
    wrong(
        "masked_attention",
        "every row has a key in every tile",
        {"peak.nan_to_num(neginf=0)": "peak"},
        fails="a band",
        textbook=True,
    ),
    wrong(
        "masked_attention",
        "divides by zero",
        {"total.clamp(min=1)": "total"},
        fails="rows with no key anywhere",
    ),
    wrong(
        "masked_attention",
        "skips by the first sequence",
        {SKIP: "if not mask.expand(*q.shape[:2], -1, -1)[0].any():"},
        fails="a mask for each sequence",
    ),
    wrong(
        "masked_attention",
        "builds the whole mask",
        {
            "allowed(rows[:, None], columns[None, :])": "allowed(torch.arange(q.shape[-2])[:, None], torch.arange(k.shape[-2])[None])[..., rows, :][..., columns]"
        },
        fails="small tiles and none wasted",
    ),
    wrong(
        "attention_backward",
        "no row term",
        {" - average[..., rows, :]": ""},
        fails="nothing is masked",
    ),
    wrong(
        "attention_backward",
        "multiplies by the mask",
        {".masked_fill(~mask, 0)": " * mask"},
        fails="rows with no key anywhere",
    ),
    wrong(
        "attention_backward",
        "skips nothing",
        {SKIP: "if False:"},
        fails="small tiles and none wasted",
    ),
    wrong(
        "attention_backward",
        "sums in half precision",
        {"torch.zeros_like(t)": "torch.zeros_like(t, dtype=dtype)"},
        fails="half precision under a mask",
    ),
    wrong(
        "merge_softmax",
        "clamps the maximum",
        {"top.nan_to_num(neginf=0)": "top.clamp(min=-1e4)"},
        fails="every score very negative",
    ),
    wrong(
        "NumelRecorder",
        "ignores keywords",
        {"tree_leaves((args, kwargs))": "tree_leaves(args)"},
        fails="a write is not a new tensor",
    ),
    wrong(
        "masked_attention",
        "an empty row has the maximum 0",
        {"tile = peak,": "tile = peak.nan_to_num(neginf=0),"},
        fails="extreme scores in float64 under a band",
    ),
    wrong(
        "attention_backward",
        "guards only the lse",
        {
            "lse[..., rows, None]).masked_fill(~mask, 0)": "lse[..., rows, None].nan_to_num(neginf=0)) * mask"
        },
        fails="extreme scores in float64 under a band",
    ),
    right(
        "merge_softmax",
        "a floor under the maximum",
        """
        def merge_softmax(a, b):
            top = torch.where(a[0] > b[0], a[0], b[0])
            floor = top.clamp(min=torch.finfo(top.dtype).min)
            return [top, *(sum((s[0] - floor).exp() * s[i] for s in (a, b)) for i in (1, 2))]
        """,
    ),
    right(
        "NumelRecorder",
        "by the schema's aliases",
        """
        class NumelRecorder(TorchDispatchMode):
            max_numel = 0

            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                out = func(*args, **kwargs or {})
                if all(r.alias_info is None for r in func._schema.returns):
                    sizes = [t.numel() for t in tree_leaves(out) if torch.is_tensor(t)]
                    self.max_numel = max([self.max_numel, *sizes])
                return out
        """,
    ),
    right(
        "tiled_attention",
        "einsum in float64, merged by log-sum-exp",
        """
        def tiled_attention(q, k, v, block, causal=False):
            outs, tiles = [], 0
            for i, qi in enumerate(q.split(block, 2)):
                out, lse = 0, torch.tensor(-torch.inf, dtype=torch.float64)
                for j, (kj, vj) in enumerate(zip(k.split(block, 2), v.split(block, 2))):
                    if causal and j > i:
                        break
                    s = torch.einsum("bhqd,bhkd->bhqk", qi.double(), kj.double()) / q.size(3) ** 0.5
                    if causal and i == j:
                        s = s + torch.full(s.shape[2:], -torch.inf).triu(1)
                    new = torch.logaddexp(lse, s.logsumexp(3, keepdim=True))
                    out = out * (lse - new).exp() + torch.einsum("bhqk,bhkd->bhqd", (s - new).exp(), vj.double())
                    lse, tiles = new, tiles + 1
                outs.append(out)
            return torch.cat(outs, 2).type_as(q), tiles
        """,
    ),
    right(
        "decoding_mask",
        "three separate rules",
        """
        def decoding_mask(queries, lengths, window=None):
            def allowed(rows, columns):
                n = lengths[:, None, None, None]
                token = n - (queries - rows)
                return (columns < n) & (columns <= token) & (columns > token - (window or 10**9))

            return allowed
        """,
    ),
    right(
        "masked_attention",
        "keys in the outer loop",
        """
        def masked_attention(q, k, v, block, allowed):
            wide = torch.float64 if q.dtype == torch.float64 else torch.float32
            lse = torch.full((*q.shape[:3], 1), -torch.inf, dtype=wide)
            out, tiles = torch.zeros(*q.shape[:3], v.size(3), dtype=wide), 0
            for j in range(0, k.size(2), block):
                kj, vj = k[:, :, j : j + block].to(wide), v[:, :, j : j + block].to(wide)
                for i in range(0, q.size(2), block):
                    qi, oi, li = (t[:, :, i : i + block] for t in (q, out, lse))
                    mask = allowed(i + torch.arange(qi.size(2))[:, None], j + torch.arange(kj.size(2))[None])
                    if mask.any():
                        s = torch.where(mask, qi.to(wide) @ kj.mT / q.size(3) ** 0.5, -torch.inf)
                        new = torch.logaddexp(li, s.logsumexp(3, keepdim=True))
                        oi.mul_((li - new).exp().nan_to_num()).add_((s - new).exp().nan_to_num() @ vj)
                        li.copy_(new)
                        tiles += 1
            return out.type_as(q), lse[..., 0], tiles
        """,
    ),
    right(
        "attention_backward",
        "einsum on slices",
        """
        def attention_backward(grad, q, k, v, out, lse, block, allowed):
            g, a, b, c, o = (t.to(lse) for t in (grad, q, k, v, out))
            sums = [t.new_zeros(t.shape) for t in (a, b, c)]
            row, root = torch.einsum("bhqd,bhqd->bhq", g, o), q.size(3) ** 0.5
            for j in range(0, k.size(2), block):
                for i in range(0, q.size(2), block):
                    r, n = slice(i, i + block), slice(j, j + block)
                    mask = allowed(torch.arange(q.size(2))[r, None], torch.arange(k.size(2))[None, n])
                    if mask.any():
                        s = torch.einsum("bhqd,bhkd->bhqk", a[:, :, r], b[:, :, n]) / root
                        p = torch.where(mask, (s - lse[:, :, r, None]).exp(), 0)
                        d = p * (torch.einsum("bhqd,bhkd->bhqk", g[:, :, r], c[:, :, n]) - row[:, :, r, None])
                        sums[0][:, :, r] += torch.einsum("bhqk,bhkd->bhqd", d, b[:, :, n]) / root
                        sums[1][:, :, n] += torch.einsum("bhqk,bhqd->bhkd", d, a[:, :, r]) / root
                        sums[2][:, :, n] += torch.einsum("bhqk,bhqd->bhkd", p, g[:, :, r])
            return [t.type_as(q) for t in sums]
        """,
    ),
    shortcut(
        "tiled_attention",
        "scaled_dot_product_attention",
        """
        def tiled_attention(q, k, v, block, causal=False):
            rows, columns = (range(0, t.shape[-2], block) for t in (q, k))
            tiles = sum(j <= i or not causal for i in rows for j in columns)
            sdpa = torch.nn.functional.scaled_dot_product_attention
            return sdpa(q.double(), k.double(), v.double(), is_causal=causal).to(q.dtype), tiles
        """,
        fails="no tensor outgrows a tile",
    ),
    *(
        shortcut(
            "tiled_attention",
            f"sdpa {name}, beside idle products",
            IDLE_PRODUCTS.format(work),
            fails="no tensor outgrows a tile",
        )
        for name, work in {
            "itself": "out = fused()",
            "in a thread": "out = ThreadPoolExecutor(1).submit(fused).result()",
            "with the modes off": "with _disable_current_modes(): out = fused()",
        }.items()
    ),
]
