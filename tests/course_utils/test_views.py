import copy
import re
from xml.etree import ElementTree

import pytest
import torch
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from course_utils.graphs import Stage, calls, capture, propagate_shapes
from course_utils.models import SmallCNN
from course_utils.serving.lowering import lower
from course_utils.serving.tasks import Slot, transfer
from course_utils.views import show_graph, show_histogram, show_rewrite, show_steps, show_timeline
from course_utils.views.charts import ORANGE, SKY
from solutions.conv_bn import rewrite_conv_bn
from solutions.silu_pass import rewrite_silu


@pytest.fixture
def shown(monkeypatch):
    objects = []
    monkeypatch.setattr("course_utils.views.pictures.display", objects.append)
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


def test_the_folded_network_is_legible_and_fits_a_laptop(shown):
    gm, _ = capture(SmallCNN().eval(), torch.zeros(4, 3, 8, 8))
    before = copy.deepcopy(gm)
    rewrite_conv_bn(gm)
    propagate_shapes(gm)
    show_rewrite(before, gm, limit=11)
    picture = ElementTree.fromstring(shown[0].data)
    pixels_high = float(picture.get("height").removesuffix("pt")) * 96 / 72
    pixels_per_unit = pixels_high / float(picture.get("viewBox").split()[3])
    smallest = min(map(float, re.findall(r'font-size="([\d.]+)"', shown[0].data)))
    # Graphviz measures text with the machine's fonts, so 650 and 11 pixels get some slack.
    assert pixels_high < 680
    assert smallest * pixels_per_unit > 10.5


def test_a_size_that_is_a_sum_has_brackets(shown):
    def join(x, y):
        return torch.cat([x.nonzero(), y.nonzero()])

    show_graph(lower(join, torch.ones(2, 3), torch.ones(2, 3))[0])
    assert any("(u0 + u1)×2" in text for text, _ in boxes(shown[0]))


def test_a_timeline_names_its_bars_and_colours_them_by_task(shown, monkeypatch):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    gm, _ = lower(lambda x: transfer(x @ x).sin(), torch.ones(2, 2))
    product, send, sine = calls(gm)
    slots = [Slot(product, 0, 0, 0.05), Slot(send, 0, 0.05, 1), Slot(sine, 0, 1, 1.001)]
    show_timeline("On one lane", ["compute", "link"], serial=slots)
    [axes], [legend] = figures[0].axes, figures[0].legends
    assert [to_hex(bar.get_facecolor()).upper() for bar in axes.patches] == [SKY, ORANGE, SKY]
    assert [text.get_text() for text in axes.texts] == ["mm", "transfer"]  # the sine has no room
    assert [text.get_text() for text in legend.texts] == ["computation", "communication"]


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
