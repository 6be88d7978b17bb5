"""Chooses a sweep's inputs, and holds some back to confirm its choice."""

from collections.abc import Callable

from omni_core import InvalidRequestError
from omni_parity.cases import CHAT, EMBEDDING, VISUAL_KINDS, Case
from omni_parity.prompt_sets import QUESTIONS, SCENES


def choose_inputs(
    given: list[Case], kind: str, is_seeded: bool, needs_held_out: bool, validate: Callable[[Case], object]
) -> tuple[list[Case], list[Case]]:
    """Return the inputs to measure, and those to hold back. With none given, they are built-in ones.

    A third of the user's inputs is held back. If they are too few for that, built-in ones are.
    """
    built_in = _built_in_inputs(given[0], kind, is_seeded, validate)
    is_bare = len(given) == 1 and not given[0].input and "seed" not in given[0].fields
    cases = built_in if is_bare and built_in else given
    if not needs_held_out:
        return cases, []
    num_held_out = len(cases) // 3
    if num_held_out:
        return cases[:-num_held_out], cases[-num_held_out:]
    return cases, built_in[-2:]


def _built_in_inputs(like: Case, kind: str, is_seeded: bool, validate: Callable[[Case], object]) -> list[Case]:
    """Other texts and seeds, with the remaining fields of `like`. A model that takes no text gets only other seeds."""
    seeds: list[dict[str, object]] = [{"seed": 1000 + index} if is_seeded else {} for index in range(len(QUESTIONS))]
    texts = SCENES if kind in VISUAL_KINDS else QUESTIONS
    if kind in (CHAT, EMBEDDING, *VISUAL_KINDS):
        cases = [Case(text, like.fields | seed) for text, seed in zip(texts, seeds, strict=False)]
        try:
            validate(cases[0])
            return cases
        except InvalidRequestError:
            pass
    if not is_seeded:
        return []
    return [Case(like.given_fields() | seed, {}) for seed in seeds[: len(SCENES)]]
