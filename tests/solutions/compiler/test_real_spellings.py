"""`CompilerBackend` on tiny random models of Hugging Face's families: counts, and results."""

import copy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from course_utils.capstone.backend import Backend
from course_utils.capstone.models import Logits, small_resnet
from course_utils.serving.decoder import Decoder, Design
from course_utils.torch_private import fresh_compiler
from solutions import CompilerBackend
from solutions.capstone import choose_passes

pytestmark = pytest.mark.slow

SIZES = {
    **{"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "use_cache": False},
    **{"num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2},
    **{"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
    **{"pad_token_id": 0, "eos_token_id": 1, "initializer_range": 0.1},
}
# These rotate queries and keys as complex numbers.
OWN_SIZES = {
    "deepseek_v2": {
        **{"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8},
        **{"v_head_dim": 8, "num_key_value_heads": 4, "n_routed_experts": 4, "n_shared_experts": 1},
    },
    "llama4_text": {"intermediate_size_mlp": 48, "num_experts_per_tok": 1},
}


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with fresh_compiler(), torch.no_grad():
        yield


def tiny(family, dtype, **settings):
    config = AutoConfig.for_model(family, **SIZES | OWN_SIZES.get(family, {}), **settings)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    for weight in (weight for weight in model.parameters() if weight.dim() == 1):
        weight.uniform_(0.5, 1.5)
    return Logits(model)


def errors(model, compiled, x):
    """How far the compiled model is from eager, and how far eager is from the exact result."""
    exact = copy.deepcopy(model).float()(x.float() if x.is_floating_point() else x)
    return (compiled(x).float() - model(x).float()).norm(), (model(x) - exact).norm()


def fusions(backend):
    return [backend.rewrites[f"fuse_{name}"] for name in ("swiglu", "experts")]


@pytest.mark.parametrize(
    ("family", "dtype", "expected"),
    [
        ("llama", torch.bfloat16, [1, 0]),
        ("qwen2", torch.bfloat16, [1, 0]),
        ("phi3", torch.float16, [1, 0]),
        ("gemma2", torch.bfloat16, [0, 0]),  # its gate is a GELU
        ("olmo2", torch.bfloat16, [1, 0]),
        ("mixtral", torch.bfloat16, [1, 1]),
        ("mixtral", torch.float32, [1, 1]),
        ("qwen2_moe", torch.bfloat16, [2, 1]),
        ("qwen3_moe", torch.bfloat16, [1, 1]),
        ("deepseek_v2", torch.bfloat16, [2, 1]),
        ("llama4_text", torch.bfloat16, [2, 0]),  # every expert runs on every token
    ],
    ids=str,
)
def test_every_gate_and_mixture_is_fused(family, dtype, expected):
    model = tiny(family, dtype)
    backend = CompilerBackend(freezing=True, generate_kernels=expected[1] > 0)
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    ours, eagers = errors(model, compiled, torch.randint(64, (2, 5)))
    assert fusions(backend) == expected
    assert ours <= 2 * eagers + 1e-5


def test_a_second_model_with_another_eps_is_fused_too():
    for eps in (1e-5, 1e-6):
        model, backend = Decoder(Design(layers=1)), CompilerBackend(generate_kernels=False)
        model.norm.eps, prompt = eps, model.prompt()
        torch.testing.assert_close(torch.compile(model, backend=backend)(*prompt), model(*prompt))
        assert backend.rewrites["fuse_norms"] == 3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_passes_of_16_capstone_round_no_worse_than_eager(dtype):
    for _ in range(4):
        torch.compiler.reset()
        model = small_resnet().to(dtype)
        compiled = torch.compile(model, backend=Backend(choose_passes(False)))
        ours, eagers = errors(model, compiled, torch.randn(2, 3, 32, 32, dtype=dtype))
        assert ours <= 2 * eagers
