"""Give a worker a lab's hidden cases without their source, and nothing else of the grader's."""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from course_utils.checking.labs import VISIBLE, Lab, all_labs
from course_utils.paths import WITHHELD


def lab_with_cases(package: str, name: str) -> Lab:
    """Afterwards the withheld packages cannot be imported."""
    lab = all_labs()[name] if package == VISIBLE else _load(f"{package}.{name.partition('_')[2]}")
    withheld = [path.name for path in WITHHELD]
    for module in [module for module in sys.modules if module.partition(".")[0] in withheld]:
        del sys.modules[module]
    sys.modules.update(dict.fromkeys(withheld))  # type: ignore[arg-type]
    return lab


def _load(name: str) -> Lab:
    """Dynamo imports the module of a function that it traces, and reads its file if it has one."""
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"{name} is missing.")
    module = sys.modules["_cases"] = ModuleType("_cases")
    exec(compile(Path(spec.origin).read_bytes(), "<hidden cases>", "exec"), vars(module))
    return module.LAB
