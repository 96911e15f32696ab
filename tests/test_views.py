import copy
from xml.etree import ElementTree

import pytest
import torch

from course_utils.graphs import Stage, capture
from course_utils.models import SmallCNN
from course_utils.views import show_graph, show_histogram, show_rewrite, show_steps
from solutions.silu_pass import rewrite_silu


@pytest.fixture
def shown(monkeypatch):
    objects = []
    monkeypatch.setattr("course_utils.pictures.display", objects.append)
    return objects


def boxes(picture):
    """The text of each node in an SVG, and whether it is marked."""
    groups = ElementTree.fromstring(picture.data).iterfind(".//{*}g[@class='node']")
    return [
        (" ".join(text.text for text in g.iterfind("{*}text")), g[1].get("stroke-width") == "4")
        for g in groups
    ]


def long_chain(x):
    for step in range(200):
        x = x * torch.sigmoid(x) if step == 120 else x.cos()
    return x


def test_a_graph_shows_calls_shapes_and_parameters(shown, capfd):
    show_graph(capture(SmallCNN().eval(), torch.zeros(4, 3, 8, 8))[0])
    text = " | ".join(text for text, _ in boxes(shown[0])).replace("\xa0", "")
    assert "F.conv2d conv2d: 4×8×8×8" in text
    assert "conv1.weight 8×3×3×3" in text
    assert capfd.readouterr().err == ""


def test_a_large_rewrite_is_cut_to_its_marked_nodes(shown):
    gm, _ = capture(long_chain, torch.zeros(2))
    before = copy.deepcopy(gm)
    rewrite_silu(gm)
    show_rewrite(before, gm, limit=8)
    marked = [text.split()[0] for text, is_marked in boxes(shown[0]) if is_marked]
    assert marked == ["torch.sigmoid", "operator.mul", "F.silu"]
    assert len(boxes(shown[0])) == 2 * (8 + 2)  # with an ellipsis at each end
    assert "8 of 203 nodes shown" in shown[0].data


def test_a_large_graph_is_cut_around_a_named_node(shown):
    gm, _ = capture(long_chain, torch.zeros(2))
    show_graph(gm, around="sigmoid", limit=5)
    assert any("torch.sigmoid" in text for text, _ in boxes(shown[0]))
    with pytest.raises(ValueError, match="no node named 'tanh'"):
        show_graph(gm, around="tanh")


def test_a_histogram_is_a_png(shown):
    show_histogram(before={"mul": 2}, after={"silu": 2})
    assert shown[0].data.startswith(b"\x89PNG")


def test_steps_show_the_changed_lines_as_text(monkeypatch):
    objects = []
    monkeypatch.setattr(
        "course_utils.views.text.display", lambda bundle, raw: objects.append(bundle)
    )
    stage = Stage("<b>mine", 1, {"b"}, {"a"}, "b = x < 2;  x = None\nreturn")
    show_steps("a = x < 1\nreturn", [stage])
    page = objects[0]["text/html"]
    assert "&lt;b&gt;mine: 1 rewrites" in page
    assert ">- a = x &lt; 1<" in page and ">+ b = x &lt; 2<" in page
