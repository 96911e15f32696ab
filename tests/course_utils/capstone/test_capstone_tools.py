"""The starter backend of lab 16, its models, and the fetching of earlier passes."""

import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from course_utils import find_miscompile, try_pass
from course_utils.capstone import models
from course_utils.capstone.backend import Backend
from course_utils.capstone.passes import (
    STARTER,
    open_kernels,
    pack_convolutions,
    pack_linears,
    put_channels_last,
)
from course_utils.errors import CourseError
from course_utils.graphs.passes import Phase
from course_utils.harness.catalogue import lab_named
from course_utils.requirements import Requirement
from course_utils.saved_passes import passes_from
from course_utils.torch_private import fresh_compiler
from solutions.capstone import choose_passes
from tests.support.notebooks import handed_in, save

pytestmark = pytest.mark.slow

pytest.importorskip("transformers")


def all_passes(gm):
    return sum(
        p(gm) for p in (*STARTER, put_channels_last, pack_linears, pack_convolutions, open_kernels)
    )


def layers():
    norm = nn.BatchNorm2d(4).eval()
    nn.init.uniform_(norm.running_var, 1, 3)
    return nn.ModuleDict({"conv": nn.Conv2d(4, 4, 1), "norm": norm, "fc": nn.Linear(4, 4, False)})


def trains_after_use(x, m):
    y = m.norm(m.conv(x))
    F.batch_norm(x, m.norm.running_mean, m.norm.running_var, training=True)
    return y, m.norm(m.conv(x))


def writes_to_a_weight(x, m):
    m.fc.weight[0] += 1
    return m.fc(x)


def writes_inside_a_gate(x, m):
    gate = F.silu(x)
    x += 1
    return gate * x


@pytest.mark.parametrize(
    "program",
    [
        trains_after_use,
        writes_to_a_weight,
        writes_inside_a_gate,
        lambda x, m: m.norm(m.conv(x)).view(-1),
        lambda x, m: m.norm(m.conv(x)) + m.conv(x),
        lambda x, m: (m.conv(x) + m.conv(x.sin())).relu() + m.conv(x[0]).relu(),
        lambda x, m: F.conv2d(x, m.conv.weight, None, (2, 1), [1], 2).relu(),
        lambda x, m: F.conv2d(x, m.conv.weight, padding="same") * m.conv(x[:0]).sum(),
        lambda x, m: F.silu(x) * F.silu(x.sin()),
        lambda x, m: (F.silu(x.mT) * x.mT).mT.view(-1),
        lambda x, m: F.silu(x.clone(), inplace=True) * x[0],
        lambda x, m: torch.add(x, x, alpha=2).relu() + (x + 1).relu() + (x + x.sin()).relu(),
        lambda x, m: m.fc(x.mT) + m.fc(x[0, 0, 0]) + m.fc(x[:0]).sum(),
        lambda x, m: sum(F.linear(x, m.fc.weight, b) for b in (x[0, 0, :, 0], x[0, 0, 0, :1])),
        lambda x, m: F.conv2d(x, m.conv.weight, x[0, 0, :, 0]),
        lambda x, m: x[0, 0, 0] * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.5)),
        lambda x, m: x[0, 0, 0] * (x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 0.5)),
    ],
)
def test_16_capstone_the_given_passes_keep_behaviour(program):
    assert try_pass(all_passes, program, torch.randn(2, 4, 4, 4), layers(), graph="held") is None


def test_16_capstone_the_whole_pipeline_survives_the_finder():
    def pipeline(gm):
        return sum(a_pass(gm) for a_pass in choose_passes(for_inductor=True))

    assert not find_miscompile(pipeline, seconds=300, graph="held", most_programs=20)


@pytest.mark.skipif(
    not (Requirement.ONEDNN.is_met and Requirement.COMPILER.is_met), reason="It needs both."
)
def test_16_capstone_inductor_adds_a_residual_in_place_only_if_nobody_needs_it():
    m, x = layers(), torch.randn(2, 4, 8, 8)

    def program(x):
        spent, needed = m.conv(x).relu(), m.conv(x.flip(0)).relu()
        return (m.conv(m.conv(spent)) + spent).relu(), (m.conv(x) + needed).relu(), needed

    with fresh_compiler(), torch.no_grad():
        compiled = torch.compile(program, backend=Backend(choose_passes(True), inductor=True))
        compiled(x)
        with torch.profiler.profile() as profile:
            results = compiled(x)
        torch.testing.assert_close(results, program(x))
    ops = [event.name for event in profile.events()]
    assert ops.count("mkldnn::_convolution_pointwise_") == 1


def test_16_capstone_each_model_gets_its_own_weights_and_keeps_them():
    first, second, x = models.small_resnet((1,)), models.small_resnet((1,)), torch.randn(1, 3, 8, 8)
    before, backend = {k: v.clone() for k, v in first.state_dict().items()}, Backend(STARTER)
    with fresh_compiler():
        with pytest.raises(Exception, match="under no_grad"):
            torch.compile(first, backend=backend)(x)
        for model in (first, second):
            with torch.no_grad():
                torch.testing.assert_close(torch.compile(model, backend=backend)(x), model(x))
    assert backend.rewrites["bake_batch_norms"] == 10
    torch.testing.assert_close(first.state_dict(), before)


def test_16_capstone_offline_it_says_so_and_uses_the_small_models(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    resnet, llama = models.load_resnet(), models.load_llama()
    assert capsys.readouterr().out.count("with random weights") == 2
    assert len(models.top_classes(resnet.model, resnet)) == 5
    assert len(models.greedy_tokens(llama.model, llama, count=2)) == 7


def test_16_capstone_earlier_passes_join_the_backend(tmp_path, capsys):
    stub = "def sink_views(gm):\n    raise NotImplementedError()"
    newer = "%pip install nothing\nboom = 1 / 0\ndef remove_dead_code(gm):\n    return 7"
    silu, pipeline = lab_named("02"), lab_named("10")
    os.utime(save(handed_in(silu), tmp_path / "z old.ipynb"), (0, 0))
    save(handed_in(silu, remove_dead_code=newer), tmp_path / "new.ipynb")
    save(handed_in(pipeline, sink_views=stub), tmp_path / "deeper" / "ten.ipynb")
    save(handed_in(lab_named("03"), solved=False), tmp_path / "untouched.ipynb")
    (tmp_path / "cut.ipynb").write_text("{")

    backend = Backend(passes := passes_from(tmp_path))
    assert "Left out: cut.ipynb" in capsys.readouterr().out
    assert [a_pass.phase for a_pass in passes] == [Phase.CAPTURED] * 2 + [Phase.LOWERED] * 4
    with fresh_compiler(), torch.no_grad():
        layer, x = nn.Linear(4, 4), torch.randn(3, 4)
        compiled = torch.compile(lambda x: x * x.sigmoid() * layer(x), backend=backend)
        torch.testing.assert_close(compiled(x), F.silu(x) * layer(x))
    assert +backend.rewrites == {"rewrite_silu": 1, "remove_dead_code": 7, "fuse_swiglu": 1}
    with pytest.raises(CourseError, match="does not exist"):
        passes_from(tmp_path / "typo")
