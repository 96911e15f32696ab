"""Lowering turned each write into a changed copy. These turn it back, where nobody could tell."""

from typing import Any

from torch.fx import GraphModule, Node

from course_utils.graphs import (
    add_call,
    aten,
    calls,
    escapes,
    find_calls,
    is_call,
    is_view,
    op_name,
    propagate,
    tidy,
)
from course_utils.serving.lanes import is_on_one_lane
from course_utils.torch_private import inductor, tree_leaves

_VIEWS: dict[Any, Any] = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
}


def write_in_place(gm: GraphModule) -> int:
    """Return the number of calls that no longer copy all that they write to."""
    count = 0
    if any("auto_functionalized" in op_name(node) for node in calls(gm)):
        propagate(gm)  # Inductor's pass asks which values share memory, which may be out of date
        count = inductor.write_in_place(gm)
    # A schedule has no event for a write that comes earlier than it did.
    for last in find_calls(gm, aten.copy_.default) if is_on_one_lane(gm) else []:
        cache, changed = last.args[:2]
        if (
            isinstance(cache, Node)
            and isinstance(changed, Node)
            and _can_write(cache, changed, last)
        ):
            gm.graph.erase_node(last)
            _write(cache, changed)
            count += 1
    if count:
        tidy(gm)
    return count


def _can_write(cache: Node, changed: Node, last: Node) -> bool:
    """As for a KV cache: a part of an input is replaced, and nothing else reads the old values."""
    if not is_call(changed, aten.index_put.default, *_VIEWS) or changed.args[0] is not cache:
        return False
    others = (user for user in changed.users if user is not last)
    is_returned = any(
        u.op == "output" or op_name(u) == "copy_" or (is_view(u) and escapes(u)) for u in others
    )
    readers = [user for user in cache.users if user not in (changed, last)]
    is_new = cache not in tree_leaves(changed.args[1:])
    is_unread = all(_is_only_overwritten(each, changed) for each in readers)
    return cache.op == "placeholder" and is_new and is_unread and not is_returned and not last.users


def _is_only_overwritten(view: Node, changed: Node) -> bool:
    """`cache[:, 3:5] = new` is lowered with a `copy` that takes the old slice for its shape."""
    copy = changed.args[1]
    if not is_call(copy, aten.copy.default) or not isinstance(copy, Node):
        return False
    return is_view(view) and list(view.users) == [copy] and copy.args[1] is not view


def _write(cache: Node, changed: Node) -> None:
    if changed.target is aten.index_put.default:
        add_call(changed, aten.index_put_.default, *changed.args, **changed.kwargs)
    else:
        _, new, *place = changed.args
        if isinstance(new, Node) and is_call(new, aten.copy.default):
            new = new.args[1]
        part = add_call(changed, _VIEWS[changed.target], cache, *place, **changed.kwargs)
        add_call(changed, aten.copy_.default, part, new)
    changed.replace_all_uses_with(cache)
