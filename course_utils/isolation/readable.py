"""Which files confined code may read: the system and Python's packages, without the secrets."""

import os
import site
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import course_utils
from course_utils.paths import CLONE
from course_utils.requirements import Requirement, find_compiler

_SYSTEM = (
    *("/bin", "/lib", "/lib64", "/sbin", "/usr", "/nix/store"),
    *("/proc", "/sys/devices/system", "/sys/fs/cgroup", "/dev/random", "/dev/urandom", "/dev/zero"),
    *("/etc/fonts", "/etc/hosts", "/etc/ld.so.cache", "/etc/localtime", "/etc/mime.types"),
    *("/etc/nsswitch.conf", "/etc/os-release", "/etc/passwd"),
)


def readable_paths(private: Iterable[str], requires: Iterable[Requirement]) -> list[Path]:
    """Files and whole folders. None of them is, or holds, a private path or the course's clone."""
    allowed: list[str | Path] = [*_SYSTEM, sys.prefix, sys.base_prefix, *package_folders()]
    allowed += course_utils.__path__
    # A cluster's environment modules add libraries from anywhere.
    allowed += [p for p in os.getenv("LD_LIBRARY_PATH", "").split(":") if p.startswith("/")]
    if Requirement.COMPILER in requires and (compiler := find_compiler()):
        allowed += [path.parents[1] for path in (compiler, compiler.resolve())]
    if Requirement.LOOPBACK in requires:
        allowed.append("/sys")  # gloo looks up the hardware behind its interface
    # Under a home folder, or the root, everything else would come too.
    roots = {Path(path).resolve() for path in allowed} - {Path.home(), *Path.home().parents}
    secrets = [Path(path).resolve() for path in private] + ([CLONE] if CLONE else [])
    return [path for root in roots if root.exists() for path in without(root, secrets)]


def package_folders() -> list[Path]:
    """Where Python finds installed packages. An import has to list these."""
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    if torch := sys.modules.get("torch"):
        folders.append(str(Path(torch.__path__[0]).parent))
    return [Path(folder).resolve() for folder in folders if Path(folder).is_dir()]


def without(path: Path, secrets: list[Path]) -> Iterator[Path]:
    """Cover all of a tree but the secrets in it. Landlock can only allow, and only whole trees."""
    if path in secrets:
        return
    if not any(secret.is_relative_to(path) for secret in secrets):
        yield path
        return
    for child in path.iterdir():
        # A link may lead back above a secret, as a virtual environment's lib64 does.
        if not child.is_symlink():
            yield from without(child, secrets)
