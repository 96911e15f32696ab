"""Hidden cases of lab 22."""

from dataclasses import replace

import torch

from course_utils.checks import products as visible
from course_utils.checks.products import a_tensor, ends_at, multiplies, packs, takes
from course_utils.codegen.terms import along, cast, kept, permute, pointwise, reduced, reshape
from course_utils.codegen.tiles import Processor, Sizes
from course_utils.harness.inputs import normal
from course_utils.labs.products.simulator import LAPTOP, PHONE, SERVER

LAB = visible.LAB.copy()
write_tile = LAB.exercises["write_tile"]
pack_panels = LAB.exercises["pack_panels"]
choose_blocking = LAB.exercises["choose_blocking"]
end_of_epilogue = LAB.exercises["end_of_epilogue"]
window_rows = LAB.exercises["window_rows"]


@write_tile.like(visible.the_first_chunk, multiplies((8, 1), (1, 6), (5, 3)))
def tall_and_wide_tiles(left, right):
    return left, right, None


@write_tile.like(visible.small_terms_and_a_large_sum, multiplies((3, 1)))
def many_small_negative_terms():
    return torch.full((3, 32), -0.25), torch.ones(32, 4), torch.full((3, 4), -(2.0**24))


@write_tile.like(visible.each_operand_is_loaded_once, multiplies((8, 3), (6, 4), counted=True))
def the_loads_of_larger_tiles(left, right):
    return left, right, None


@pack_panels.like(visible.three_whole_panels, matrix=normal(1, 48))
def a_depth_of_one(matrix):
    return matrix, 24


@pack_panels.like(visible.a_last_panel_that_is_not_full, matrix=normal(6, 3))
def fewer_columns_than_one_panel(matrix):
    return matrix, 16


@pack_panels.like(visible.sizes_that_are_symbols, packs((0, 2)), matrices=normal(3, 4, 16))
def a_symbolic_batch_that_needs_no_padding(matrices):
    return matrices, 8


@choose_blocking.like(visible.a_large_product, takes())
def a_deep_product_on_eight_threads():
    return Sizes(rows=576, depth=4096, columns=512), replace(LAPTOP, threads=8)


@choose_blocking.like(visible.little_work_for_each_thread, takes())
def the_patches_of_an_image():
    return Sizes(rows=197, depth=768, columns=576), SERVER


@choose_blocking.like(visible.little_work_for_each_thread, takes())
def a_short_prompt_on_six_threads():
    return Sizes(rows=40, depth=576, columns=272), replace(PHONE, threads=6)


@choose_blocking.like(visible.few_columns_on_wide_vectors, takes())
def a_convolution_with_96_filters():
    return Sizes(rows=784, depth=576, columns=96), SERVER


@choose_blocking.like(visible.a_batch_of_small_products, takes())
def five_groups():
    return Sizes(rows=150, depth=288, columns=80, batches=5), replace(LAPTOP, threads=8)


@choose_blocking.like(visible.a_small_cache, takes())
def a_small_cache_and_few_registers():
    processor = Processor(registers=16, lanes=8, cache=128 * 1024, threads=3)
    return Sizes(rows=420, depth=1536, columns=320), processor


@end_of_epilogue.like(visible.paths_that_meet_again, ends_at("residual"))
def paths_of_three_lengths():
    y = a_tensor(5, 8)
    square = pointwise("mul", y, y)
    cube = pointwise("mul", square, y)
    inner = pointwise("tanh", pointwise("add", y, cube))
    gelu = pointwise("mul", pointwise("neg", y), inner)
    residual = pointwise("add", a_tensor(5, 8), gelu)
    return locals()


@end_of_epilogue.like(visible.a_value_that_two_results_need, ends_at("active"))
def a_value_that_is_also_kept():
    y = a_tensor(3, 4)
    active = pointwise("tanh", y)
    doubled = pointwise("add", active, active)
    for_the_next_product = kept(active)
    return locals()


@end_of_epilogue.like(visible.a_reduction_on_one_path, ends_at("scaled"))
def a_reduction_of_another_tensor():
    y = a_tensor(4, 6)
    top = reduced("maximum", a_tensor(4, 9), [1])
    scaled = pointwise("div", y, top)
    total = reduced("add", scaled, [0])
    return locals()


@end_of_epilogue.like(visible.views_in_the_middle_and_at_the_end, ends_at("joined"))
def a_view_on_one_of_two_paths():
    y = a_tensor(4, 6)
    flat = reshape(y, [24])
    half = reshape(cast(y, torch.float16), [24])
    joined = pointwise("add", flat, half)
    turned = permute(reshape(joined, [4, 6]), [1, 0])
    return locals()


@end_of_epilogue.like(visible.a_product_that_is_broadcast, ends_at("active"))
def a_column_that_is_broadcast_later():
    y = a_tensor(4, 1)
    active = pointwise("sigmoid", y)
    gated = pointwise("mul", a_tensor(4, 6), active)
    return locals()


@end_of_epilogue.like(visible.one_row_in_every_row)
def two_halves_that_gate_each_other():
    y = a_tensor(4, 6)
    gate, up = along(y, 1, 3, lambda n: n), along(y, 1, 3, lambda n: n + 3)
    gated = pointwise("mul", gate, up)
    return locals()


@window_rows.like(visible.stride_and_dilation, image=normal(3, 10, 8, 1))
def dilated_down_and_strided_across(image):
    return image, {"taps": (3, 1), "stride": (1, 2), "dilation": (3, 1)}


@window_rows.like(visible.three_groups, image=normal(1, 6, 5, 4))
def a_group_for_each_channel(image):
    return image, {"taps": (3, 3), "stride": (2, 1), "groups": 4}


@window_rows.like(visible.one_dimension_of_space, video=normal(2, 4, 5, 6, 4))
def three_dimensions_of_space(video):
    return video, {"taps": (2, 1, 2), "stride": (1, 2, 1), "dilation": (2, 1, 3), "groups": 2}


write_tile.rule("must hold the tile's product")
write_tile.rule("summed by themselves", visible.small_terms_and_a_large_sum)
write_tile.rule("touches memory as little", visible.each_operand_is_loaded_once)
pack_panels.rule("holds the matrix's columns")
pack_panels.rule("Any size may be a symbol", visible.sizes_that_are_symbols)
choose_blocking.rule("earns by its `cycles`")
end_of_epilogue.rule("Return the last term")
window_rows.rule("are the elements that")
