"""Compile kernels, on as many cores as there are."""

import ctypes
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import psutil
import torch

from course_utils.codegen.formulas import HEADER
from course_utils.codegen.parts import CompileC, Parts
from course_utils.codegen.product_code import ATTENTION
from course_utils.codegen.tiles import Tile
from course_utils.codegen.writer import Step
from course_utils.loops.c_code import compiler_command
from course_utils.loops.libraries import again_if_damaged, kernel_folder, open_library

KERNELS_IN_A_LIBRARY = 6  # at least. With fewer, starting the compiler costs too much

_TILE = HEADER + Path(__file__).with_name("tile.c").read_text("utf-8")
_TEAM = Path(__file__).with_name("team.c").read_text("utf-8")


@dataclass(frozen=True)
class Built:
    run: Any  # the function of team.c
    addresses: dict[Any, Any]  # of each tile's function, and of each kernel by its name


def build(steps: Sequence[Step], parts: Parts) -> Built:
    kernels = list({step.name: step for step in steps}.values())
    tiles = list({each for step in kernels for each in step.arguments if isinstance(each, Tile)})
    cores = psutil.cpu_count(logical=False) or 1
    shares = max(min(cores, len(kernels) // KERNELS_IN_A_LIBRARY), 1)
    kernels.sort(key=lambda kernel: len(kernel.body))
    groups = [kernels[share::shares] for share in range(shares)]
    with ThreadPoolExecutor(cores) as pool:
        libraries = pool.map(partial(_library, parts.compile_c), map(_source, groups))
        sources = [_tile_source(tile, parts.products.write_tile) for tile in tiles]
        products = pool.map(partial(_multiply, parts.compile_c), sources, tiles)
        functions: dict[Any, Any] = dict(zip(tiles, products, strict=True))
        for group, library in zip(groups, libraries, strict=True):
            functions |= {kernel.name: library[kernel.name] for kernel in group}
    run = library.run
    run.argtypes, run.restype = [ctypes.c_char_p, ctypes.c_long] * 2, None
    addresses = {key: ctypes.cast(each, ctypes.c_void_p).value for key, each in functions.items()}
    return Built(run, addresses)


@cache
def _multiply(compile_c: CompileC, source: str, tile: Tile) -> Any:
    return _library(compile_c, source, *_tile_options(tile)).multiply


def _tile_source(tile: Tile, write_tile: Callable[[int, int], str]) -> str:
    """Rows that are left over need lower tiles, so there is one of each height."""
    cases = (
        f"case {rows}: {{ FIND_ROWS({rows}) {{\n{write_tile(rows, tile.vectors)}\n}} break; }}"
        for rows in range(1, tile.rows + 1)
    )
    return _TILE.replace("A_CASE_FOR_EACH_HEIGHT", "\n".join(cases))


def _source(kernels: list[Step]) -> str:
    attends = any("attend(" in kernel.body for kernel in kernels)
    return "\n".join([HEADER, _TEAM, ATTENTION * attends, *(kernel.source for kernel in kernels)])


def _tile_options(tile: Tile) -> list[str]:
    """Only here may the compiler fuse a product and a sum as it likes."""
    options = [f"-DROWS={tile.rows}", f"-DVECTORS={tile.vectors}", f"-DLANES={tile.lanes}"]
    if tile.weights != torch.float32:
        options.append(f"-DWIDEN=from_{str(tile.weights).removeprefix('torch.')}")
    return [*options, "-ffp-contract=fast"]


@again_if_damaged
def _library(compile_c: CompileC, source: str, *options: str) -> ctypes.CDLL:
    command = [*compiler_command(), "-fno-strict-aliasing", "-funswitch-loops", *options]
    return open_library(compile_c(source, command, kernel_folder()))
