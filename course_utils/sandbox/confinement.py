"""Take away from this process, for good, what student code has no need of."""

import contextlib
import errno
import os
import shutil
import site
import socket
import sys
import uuid
from collections.abc import Collection, Iterable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import psutil

from course_utils.errors import CourseError
from course_utils.files import CLONE, PACKAGE, WITHHELD
from course_utils.requirements import Requirement, find_compiler
from course_utils.sandbox import linux
from course_utils.sandbox.protocol import DISK_BYTES, Trial

_MOVES_ABI = 2  # the first Landlock that lets a file move to another folder
_SIGNALS_ABI = 6  # the first Landlock that keeps signals inside
_REFUSED = ("io_uring_setup", "add_key", "keyctl", "request_key", "truncate")
# Landlock does not cover a file's mode, owner, times or attributes. These calls report success and
# do nothing, so that copying a file in the scratch folder still works.
_IGNORED = (
    *("chmod", "fchmod", "fchmodat", "chown", "fchown", "lchown", "fchownat"),
    *("utime", "utimes", "futimesat", "utimensat"),
    *("setxattr", "lsetxattr", "fsetxattr", "removexattr", "lremovexattr", "fremovexattr"),
    *(452, 463, 466),  # fchmodat2, setxattrat, removexattrat: newer than libseccomp may be
)

_SYSTEM = (
    *("/bin", "/lib", "/lib64", "/sbin", "/usr", "/nix/store"),
    *("/proc", "/sys/devices/system", "/sys/fs/cgroup", "/dev/random", "/dev/urandom", "/dev/zero"),
    *("/etc/fonts", "/etc/hosts", "/etc/ld.so.cache", "/etc/localtime", "/etc/mime.types"),
    *("/etc/nsswitch.conf", "/etc/os-release", "/etc/passwd"),
)

# What student code can do where the system lacks something. Any other gap is only told of.
_NOT_LINUX = "read and write your files and use the network (the sandbox needs Linux)"
_NO_LANDLOCK = "read and write your files (the kernel has no Landlock)"
_NO_SECCOMP = "use the network and change file modes (seccomp is not available)"
_NO_NAMESPACES = "use the network in labs with ranks (user namespaces are switched off)"
_UNSAFE = (_NOT_LINUX, _NO_LANDLOCK, _NO_SECCOMP, _NO_NAMESPACES)


def foreseen_gaps() -> list[str]:
    """Those that show without confining a process."""
    if sys.platform != "linux":
        return [_NOT_LINUX]
    return [_NO_LANDLOCK] * (not _landlock()) + [_NO_SECCOMP] * (not _seccomp())


def expect_confinement(gaps: Iterable[str]) -> None:
    if unsafe := [gap for gap in gaps if gap in _UNSAFE]:
        raise CourseError(
            f"No notebook was run, since here student code could {', and '.join(unsafe)}. "
            "Grade on Linux 5.13 or later, on Gradescope, or in the container of docs/grading.md. "
            'Or take that risk, with "sandbox": "optional" in course.json.'
        )


class Confinement:
    """Made once for a lab, which loads the libraries, and then applied in each worker."""

    def __init__(self, requires: Collection[Requirement]) -> None:
        self._requires, self._loopback = requires, Requirement.LOOPBACK in requires
        _landlock()
        _seccomp()

    def apply(self, scratch: Path, trial: Trial) -> list[str]:
        """Confine this process. Return what it can still do, because the system lacks the means."""
        if sys.platform != "linux":
            return [_NOT_LINUX]
        gaps = []
        _limit_resources(trial.limits.memory_bytes)
        needed = [Path(os.__file__), *package_folders(), PACKAGE, scratch]
        if (user := trial.user) and os.geteuid() == 0 and not linux.become(user, scratch, needed):
            gaps.append(f"run as root ({user} cannot read this Python, or cannot be switched to)")
        if self._loopback and not linux.enter_own_network():
            gaps.append(_NO_NAMESPACES)
        linux.drop_capabilities()
        if not _landlock():
            gaps.append(_NO_LANDLOCK)
        else:
            self._restrict_files(scratch, trial.private)
            if _landlock().get_abi_version() < _MOVES_ABI:
                _move_by_copying()
            if _landlock().get_abi_version() < _SIGNALS_ABI:
                gaps.append("send signals to your processes (Linux is older than 6.12)")
        if not self._restrict_calls():
            gaps.append(_NO_SECCOMP)
        return gaps

    def _restrict_files(self, scratch: Path, private: Collection[str]) -> None:
        access = _landlock().AccessFs
        rules = _landlock().Landlock(strict=False)
        if self._loopback:
            rules.allow_all_network()
        for path in readable_paths(private, self._requires):
            listing = access.READ_DIR if path.is_dir() else 0
            rules.add_path_rule(path, access=access.READ_FILE | access.EXECUTE | listing)
        rules.add_path_rule(*package_folders(), access=access.READ_DIR)
        rules.add_path_rule(os.devnull, access=access.READ_FILE | access.WRITE_FILE)
        rules.add_path_rule(scratch, access=~(access.MAKE_CHAR | access.MAKE_BLOCK))
        rules.apply()

    def _restrict_calls(self) -> bool:
        if not (seccomp := _seccomp()):
            return False
        rules, refuse = seccomp.SyscallFilter(seccomp.ALLOW), seccomp.ERRNO(errno.EACCES)
        for call in _REFUSED:
            rules.add_rule(refuse, call)
        for ignored in _IGNORED:
            rules.add_rule(seccomp.ERRNO(0), ignored)
        if self._loopback:
            for family in set(range(64)) - {socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK}:
                rules.add_rule(refuse, "socket", seccomp.Arg(0, seccomp.MASKED_EQ, 0xFF, family))
        else:
            rules.add_rule(refuse, "socket")
        # One end of a datagram pair can be pointed at any other local socket.
        for kind in (socket.SOCK_DGRAM, socket.SOCK_RAW):
            rules.add_rule(refuse, "socketpair", seccomp.Arg(1, seccomp.MASKED_EQ, 0xF, kind))
        try:
            rules.load()
        except OSError:
            return False
        return True


def readable_paths(private: Iterable[str], requires: Iterable[Requirement]) -> list[Path]:
    """Files and whole folders. None of them is, or holds, a private path or the course's clone."""
    allowed: list[str | Path] = [*_SYSTEM, sys.prefix, sys.base_prefix, *package_folders()]
    allowed.append(PACKAGE)
    # A cluster's environment modules add libraries from anywhere.
    allowed += [p for p in os.getenv("LD_LIBRARY_PATH", "").split(":") if p.startswith("/")]
    if Requirement.COMPILER in requires and (compiler := find_compiler()):
        allowed += [path.parents[1] for path in (compiler, compiler.resolve())]
    if Requirement.LOOPBACK in requires:
        allowed.append("/sys")  # gloo looks up the hardware behind its interface
    # Under a home folder, or the root, everything else would come too.
    roots = {Path(path).resolve() for path in allowed} - {Path.home(), *Path.home().parents}
    secrets = [Path(path).resolve() for path in private] + WITHHELD + ([CLONE] if CLONE else [])
    return [path for root in roots if os.access(root, os.F_OK) for path in without(root, secrets)]


def package_folders() -> list[Path]:
    """Where Python finds installed packages. An import has to list these."""
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    if torch := sys.modules.get("torch"):
        folders.append(str(Path(torch.__path__[0]).parent))
    return [Path(folder).resolve() for folder in folders if os.access(folder, os.X_OK)]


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


def _move_by_copying() -> None:
    """So that an answer which renames its draft into another folder works here as at home."""

    def move(rename: Any, source: Any, target: Any, **folders: Any) -> None:
        try:
            rename(source, target, **folders)
        except OSError as error:
            if error.errno != errno.EXDEV or folders:
                raise
            beside = Path(target).with_name(f".{uuid.uuid4()}")
            is_folder = Path(source).is_dir()
            (shutil.copytree if is_folder else shutil.copy)(source, beside)
            rename(beside, target)
            (shutil.rmtree if is_folder else os.unlink)(source)

    os.rename, os.replace = partial(move, os.rename), partial(move, os.replace)


def _limit_resources(memory_bytes: int) -> None:
    """The reaper watches memory in use. These stop what would be too quick for it."""
    import resource

    reserved = psutil.Process().memory_info().data
    for kind, most in (
        (resource.RLIMIT_DATA, reserved + 2 * memory_bytes),
        (resource.RLIMIT_FSIZE, DISK_BYTES),
        (resource.RLIMIT_CORE, 0),
    ):
        with contextlib.suppress(ValueError):  # the account's own limit is lower
            resource.setrlimit(kind, (most, most))
    with contextlib.suppress(OSError):  # if memory runs out, the grader should be the last to go
        Path("/proc/self/oom_score_adj").write_text("1000")


@cache
def _landlock() -> Any:
    """The library, or None where it or the kernel's side of it is missing."""
    try:
        import py_landlock
    except ImportError:
        return None
    try:
        py_landlock.get_abi_version()
    except (OSError, py_landlock.LandlockError):
        return None
    return py_landlock


@cache
def _seccomp() -> Any:
    try:
        import pyseccomp
    except (ImportError, RuntimeError):
        return None
    return pyseccomp
