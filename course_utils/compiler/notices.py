"""What a compiler leaves uncompiled, it says, and only once."""

import warnings

from course_utils.compiler.watching import WATCHER

_said: set[str] = set()


class NotCompiled(UserWarning):
    """The results are right. They may take longer than they could."""


def say_once(*sentences: str, name_single_ops: bool = False) -> None:
    """One warning, with those of the sentences that are new."""
    if WATCHER.get().takes_notice(sentences, name_single_ops):
        return
    if new := [sentence for sentence in dict.fromkeys(sentences) if sentence not in _said]:
        _said.update(new)
        warnings.warn(" ".join(new), NotCompiled, stacklevel=2)


def forget_what_was_said() -> None:
    _said.clear()
