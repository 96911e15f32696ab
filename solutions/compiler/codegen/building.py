"""Compile kernels, on as many cores as there are."""

import ctypes
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch

from course_utils.loops.c_code import compiler_command
from course_utils.loops.libraries import again_if_damaged, kernel_folder, open_library
from solutions.compiler.codegen.formulas import HEADER
from solutions.compiler.codegen.product_code import ATTENTION
from solutions.compiler.codegen.tiles import Tile
from solutions.compiler.codegen.writer import Step
from solutions.loop_codegen import compile_c

KERNELS_IN_A_LIBRARY = 6  # at least. With fewer, starting the compiler costs too much

_TILE = Path(__file__).with_name("tile.c").read_text("utf-8")
_TEAM = Path(__file__).with_name("team.c").read_text("utf-8")


@dataclass(frozen=True)
class Built:
    run: Any  # the function of team.c
    addresses: dict[str | Tile, int]  # of each tile's function, and each kernel's by its name


def build(steps: Iterable[Step]) -> Built:
    kernels = list({step.name: step for step in steps}.values())
    tiles = list({a: None for step in steps for a in step.arguments if isinstance(a, Tile)})
    cores = psutil.cpu_count(logical=False) or 1
    shares = max(min(cores, len(kernels) // KERNELS_IN_A_LIBRARY), 1)
    groups = [kernels[share::shares] for share in range(shares)]
    with ThreadPoolExecutor(cores) as pool:
        load = partial(pool.submit, again_if_damaged(_library))
        for_tiles = [load(_TILE, *_tile_options(tile)) for tile in tiles]
        for_groups = [load(_source(group)) for group in groups]
    functions: dict[Any, Any] = {
        step.name: library.result()[step.name]
        for group, library in zip(groups, for_groups, strict=True)
        for step in group
    }
    functions |= {t: library.result().multiply for t, library in zip(tiles, for_tiles, strict=True)}
    run = for_groups[0].result().run
    run.argtypes, run.restype = [ctypes.c_char_p, ctypes.c_long, ctypes.c_char_p, ctypes.c_int], None
    return Built(run, {key: ctypes.cast(f, ctypes.c_void_p).value or 0 for key, f in functions.items()})


def _source(kernels: list[Step]) -> str:
    attends = any("attend(" in kernel.body for kernel in kernels)
    return "\n".join([HEADER, _TEAM, ATTENTION * attends, *(kernel.source for kernel in kernels)])


def _tile_options(tile: Tile) -> list[str]:
    """Only here may the compiler fuse a product and a sum as it likes."""
    is_narrow = int(tile.weights == torch.bfloat16)
    sizes = f"-DROWS={tile.rows} -DVECTORS={tile.vectors} -DLANES={tile.lanes} -DNARROW={is_narrow}"
    return [*sizes.split(), "-ffp-contract=fast"]


def _library(source: str, *options: str) -> ctypes.CDLL:
    command = [*compiler_command(), "-fno-strict-aliasing", "-funswitch-loops", *options]
    return open_library(compile_c(source, command, kernel_folder()))
