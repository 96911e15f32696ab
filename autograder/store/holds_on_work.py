"""The reasons for which it is not yet known what some work is worth."""

from collections.abc import Iterator

from autograder.results import System
from autograder.store.history import Attempt
from autograder.store.marks import ACCEPT, Hold, HoldKind, Mark
from autograder.store.settings import SETTINGS
from autograder.store.tallies import Tally
from autograder.store.work import are_the_same
from course_utils.notebook.notes import NoteKind, as_sentences

_PICK = f"Choose with `compile-grader pick`, or keep the one that counts with {ACCEPT}."
_REGRADE = "Run `compile-grader regrade`."
_GRADE_ANOTHER = "Grade a usable file with `--student`"


def holds_on_work(mark: Mark) -> list[Hold]:
    return [] if mark.is_excused else [*_on_what_is_collected(mark), *_on_what_counts(mark)]


def contenders(mark: Mark) -> list[Attempt]:
    """The attempt that counts, and any that could take its place."""
    work, pick = mark.work, mark.work.pick
    # A pick settles the attempts that there were, until a new one comes to count.
    settled = pick.among if pick and mark.counted and mark.counted.key in pick.among else []
    rivals = [] if work.record.settings.counts == "best" else work.usable
    return [
        attempt
        for attempt in work.attempts
        if attempt is mark.counted
        or not (attempt.key in settled or work.is_superseded(attempt, rivals))
    ]


def _on_what_is_collected(mark: Mark) -> Iterator[Hold]:
    work = mark.work
    if work.awaits_autograde:
        reason = "nbgrader has collected work that is not graded yet."
        yield Hold(HoldKind.NOT_GRADED, reason, "Run `nbgrader autograde`.")
    if (time := work.missed_time) and not mark.override:
        reason = f"Moodle's worksheet has work of {time:%Y-%m-%d %H:%M}, which the course lacks."
        step = "Grade a new download with its worksheet"
        if mark.counted:
            yield Hold(HoldKind.LATER_ATTEMPT, reason, f"{step}, or keep the mark with {ACCEPT}.")
        else:
            yield Hold(HoldKind.NOT_GRADED, reason, f'{step}, or set "overrides" in {SETTINGS}.')


def _on_what_counts(mark: Mark) -> Iterator[Hold]:
    if override := mark.override:
        if any(attempt.seen > override.at for attempt in mark.work.attempts):
            step = f"Change it in {SETTINGS}, or keep it with {ACCEPT}."
            yield Hold(HoldKind.AFTER_OVERRIDE, "Work has come since the override.", step)
        if mark.cap is None and (override.value or 0) > mark.points.with_extra_credit:
            reason = f"The override is more than all {mark.points.with_extra_credit:g} points."
            yield Hold(HoldKind.OUT_OF_RANGE, reason, f'Correct it, or set "cap" in {SETTINGS}.')
    elif mark.tally:
        yield from _on_the_answers(mark.tally)
        yield from _on_the_time(mark.tally)
        yield from _on_other_attempts(mark, mark.tally)
    elif mark.counted:
        step = f'{_GRADE_ANOTHER}, or set "overrides" in {SETTINGS}.'
        if mark.lab is None:
            step = f"{_GRADE_ANOTHER}, or run `compile-grader forget --lab unknown`."
        cause = as_sentences(mark.result.notes)
        yield Hold(HoldKind.NOT_GRADED, cause, _REGRADE if mark.counted.awaits_grading else step)
    elif not (mark.work.missed_time or mark.work.parties.is_in_two_teams(mark.person)):
        yield from _on_having_no_work(mark)


def _on_having_no_work(mark: Mark) -> Iterator[Hold]:
    if mark.total is not None:
        return
    step = f'Under the lab in {SETTINGS}, set "zero_for_no_work", or list them as "excused".'
    if mark.work.record.settings.of(mark.lab).zero_for_no_work:
        step = "They get 0 at the first export after their time is up."
    yield Hold(HoldKind.NO_WORK, "Nothing was handed in.", step)


def _on_the_answers(tally: Tally) -> Iterator[Hold]:
    for name, each in tally.scores.items():
        if each.is_outdated:
            reason = f"{name} has changed since it was marked."
            if each.is_disputed:
                given = " and ".join(f"{m.score:g}" for m in each.marks if m.score is not None)
                reason = f"{name} has two marks ({given}), and neither is known to be the later."
            step = "Mark it again, or press Resolve in formgrader."
            yield Hold(HoldKind.CHANGED_AFTER_MARKING, reason, step)
        elif each.score is None:
            step = "Mark it in formgrader, or share it out with `compile-grader sheets`."
            yield Hold(HoldKind.UNMARKED, f"{name} is not marked.", step)
        elif each.max_score and not (
            0 <= (each.by_hand or 0) <= each.max_score and each.score >= 0
        ):
            reason = f"{name} has the mark {each.score:g}, out of {each.max_score:g}."
            step = "Correct it in formgrader. A bonus goes under Extra credit."
            yield Hold(HoldKind.OUT_OF_RANGE, reason, step)
    if signs := [note for note in tally.result.notes if note.kind is NoteKind.TAMPERING]:
        step = f'Read the notebook. Then run {ACCEPT}, or set "overrides" in {SETTINGS}.'
        yield Hold(HoldKind.TAMPERING, as_sentences(signs[:1]), step)


def _on_the_time(tally: Tally) -> Iterator[Hold]:
    if not tally.time_matters:
        return
    work, attempt = tally.work, tally.work.first_untimed(tally.attempt)
    system = attempt.origin.system if attempt.origin else None
    which = f"attempt {work.numbers[attempt]}" if len(work.attempts) > 1 else "the work"
    reason, step = f"It is not known when {which} came.", f'Set "handed_in" in {SETTINGS}.'
    if work.deadline is None:
        reason = "Canvas says that it was late, and the lab has no due date."
        step = f'Set "due" in {SETTINGS}.'
    elif work.lacks_a_zone(attempt) and system is not System.NBGRADER:
        reason, step = "The LMS gives its time with no zone.", f'Set "lms_time_zone" in {SETTINGS}.'
    elif work.lacks_a_zone(attempt) or (work.handed_in(attempt) and not work.record.zone):
        reason = "Whether it was late depends on the time zone."
        step = f'Set "time_zone" or "handed_in" in {SETTINGS}.'
    elif system is System.CANVAS:
        reason = f"Canvas says that work was late, and not when {which} came."
    elif system is System.MOODLE:
        step = 'Grade the download with its worksheet as `--roster`, or set "handed_in".'
    if attempt is not tally.attempt:
        reason += f" It has the same file as attempt {work.numbers[tally.attempt]}, which counts."
    yield Hold(HoldKind.TIME_UNKNOWN, reason, f"{step} Or take no penalty, with {ACCEPT}.")


def _on_other_attempts(mark: Mark, tally: Tally) -> Iterator[Hold]:
    work, counted = mark.work, tally.attempt
    todays_cases = work.record.own_files.get(mark.lab or "", "")
    for other in contenders(mark):
        this, that = work.numbers[counted], work.numbers[other]
        if other.copies and other.is_graded and other.result.own_files != todays_cases:
            yield Hold(HoldKind.NEEDS_REGRADE, "The lab's files in labs/ have changed.", _REGRADE)
        elif other is counted or are_the_same(other, counted):
            continue
        elif other.awaits_grading:
            reason = f"Attempt {that} has no verdicts. {as_sentences(other.why_unusable)}"
            yield Hold(HoldKind.NOT_GRADED, reason, _REGRADE)
        elif not other.is_usable:
            # Beside nothing but an untouched notebook, a damaged one is probably the real work.
            if work.latest([*work.usable, other]) is other and (work.usable or not other.is_graded):
                reason = f"Attempt {that} cannot be used. {as_sentences(other.why_unusable)}"
                step = f"{_GRADE_ANOTHER}, or keep the one that counts with {ACCEPT}."
                yield Hold(HoldKind.LATER_ATTEMPT, reason, step)
        elif work.picked:
            reason = f"Attempt {that} has come since attempt {this} was picked."
            yield Hold(HoldKind.LATER_ATTEMPT, reason, _PICK)
        elif work.record.settings.counts == "latest" and _may_differ(tally, mark.tallies[other]):
            is_a_teammate_s = mark.team and other.student != counted.student
            kind = HoldKind.TEAM_HAS_SEVERAL if is_a_teammate_s else HoldKind.UNSURE_ORDER
            yield Hold(
                kind, f"It is not known that attempt {this} came after attempt {that}.", _PICK
            )


def _may_differ(one: Tally, other: Tally) -> bool:
    def worth(tally: Tally) -> object:
        unmarked = {name: s.answer for name, s in tally.scores.items() if s.awaits_a_person}
        return tally.total, tally.free_days, tally.time_matters, unmarked

    return worth(one) != worth(other)
