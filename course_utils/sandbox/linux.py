"""The Linux calls that Python has no function for."""

import ctypes
import os
import socket
import struct
from pathlib import Path

from course_utils.forking import works_in_a_fork

_PR_SET_DUMPABLE, _PR_SET_CHILD_SUBREAPER = 4, 36
_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000
_CAPABILITY_VERSION = 0x20080522
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def adopt_orphans() -> None:
    """A descendant whose parent ends becomes this process's child, so that it can be found."""
    _call("prctl", _PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def become(user: str, home: Path, needed: list[Path]) -> bool:
    """Turn from root into this user, if they can then still read all that is `needed`."""
    import pwd

    def switch() -> None:
        account = pwd.getpwnam(user)
        os.chown(home, account.pw_uid, account.pw_gid)
        os.setgroups([])
        os.setgid(account.pw_gid)
        os.setuid(account.pw_uid)
        # Or else its own files in /proc would stay root's.
        _call("prctl", _PR_SET_DUMPABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        if not all(os.access(path, os.R_OK) for path in needed):
            raise PermissionError(user)

    if not works_in_a_fork(switch):  # there is no way back, so a copy goes first
        os.chown(home, os.geteuid(), os.getegid())
        return False
    switch()
    os.environ["USER"] = user
    return True


def drop_capabilities() -> None:
    """Give up what root may do beyond other users, such as raising its own limits."""
    _call("capset", (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)())


def enter_own_network() -> bool:
    """Move to a network that has only a loopback interface, if the system lets users do so."""
    # Some systems refuse only half-way, and there is no way back. So a copy goes first.
    if not works_in_a_fork(_enter_own_network):
        return False
    _enter_own_network()
    return True


def _enter_own_network() -> None:
    import fcntl

    user, group = os.geteuid(), os.getegid()
    _call("unshare", _CLONE_NEWUSER | _CLONE_NEWNET)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def _call(name: str, *args: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*args) != 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
