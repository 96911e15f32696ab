"""How a pass's time grows with the graph: `python -m benchmarks.editing`."""

import time

import torch
from torch.fx import Graph, GraphModule

from course_utils.capstone.models import load_llama
from course_utils.graphs import add_call, calls, capture, op_name
from course_utils.serving.lowering import lower


def repeated(gm: GraphModule, times: int) -> GraphModule:
    """So many copies of the graph, one after another, on the same inputs."""
    graph = Graph()
    inputs = {node: graph.node_copy(node) for node in gm.graph.find_nodes(op="placeholder")}
    for _ in range(times):
        result = graph.graph_copy(gm.graph, dict(inputs))
    graph.output(result)
    return GraphModule(gm, graph)


def microseconds_for_each_call(gm: GraphModule) -> float:
    """To add a call beside every product."""
    products = [node for node in calls(gm) if op_name(node) == "mul"]
    start = time.perf_counter()
    for node in products:
        add_call(node, torch.ops.aten.neg.default, node.all_input_nodes[0])
    return 1e6 * (time.perf_counter() - start) / len(products)


@torch.no_grad()
def main() -> None:
    example = load_llama()
    for kind, trace in {"Dynamo's": capture, "lowered": lower}.items():
        gm, _ = trace(example.model, example.input)  # type: ignore[operator]
        microseconds_for_each_call(repeated(gm, 1))  # which fills the cache of fake tensors
        for graph in (repeated(gm, 1), repeated(gm, 10)):
            size, each = len(graph.graph.nodes), microseconds_for_each_call(graph)
            print(f"{example.name}, {kind}, {size} nodes: {each:.0f} microseconds")


if __name__ == "__main__":
    main()
