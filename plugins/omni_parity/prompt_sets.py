"""Built-in sets of prompts, which cover what a port's own few prompts tend to miss. This module loads no torch."""

from collections.abc import Callable
from itertools import cycle, islice

from omni_core import Engine, InvalidRequestError, SetupError
from omni_parity.cases import CHAT, EMBEDDING, VISUAL_KINDS, Case

QUESTIONS = [
    "Explain why the sea is salty.",
    "Write a short note that thanks a neighbour for watering the plants.",
    "What is the difference between a list and a tuple in Python?",
    "Give three tips for a long train journey.",
    "Describe how bread is made.",
    "Summarise the water cycle for a child.",
    "What should I check before buying a used bicycle?",
    "Tell a short story about a lighthouse.",
    "How does a vaccine work?",
]
SCENES = [
    "a lighthouse on a cliff at dawn",
    "a portrait of an old sailor, in oil",
    "a bowl of ramen on a wooden table",
    "a red fox in deep snow",
    "a busy street at night, in the rain",
    "a diagram of a bicycle",
]
_SCRIPTS = {
    "chinese": "黎明时分，悬崖上有一座灯塔。请描述一下这个场景。",  # noqa: RUF001
    "japanese": "深い雪の中を、赤いキツネが歩いています。",
    "korean": "비 오는 밤, 붐비는 거리를 묘사해 주세요.",
    "arabic": "صف سوقًا قديمًا في الصباح الباكر.",
    "hindi": "बरसात के दिन एक छोटे गाँव का वर्णन कीजिए।",
    "russian": "Опиши старый мост через реку зимой.",
    "thai": "ช่วยบรรยายตลาดน้ำในตอนเช้า",
    "symbols": "🦊❄️ → 🏔️?\tx² + y² ≤ 1,\n    naïve cafe\u0301, 3.14159e-10",
}
# In tokens. These lie on both sides of the sizes of pages, tiles and chunks.
_ODD_LENGTHS = (1, 2, 15, 16, 17, 31, 33, 63, 65, 127, 129, 255, 257)
_LONG_LENGTHS = (500, 1030, 2060, 4100)
_ODD_SHAPES = ((272, 208), (208, 336), (592, 304), (320, 448))  # of pictures
_LONG_SCENE_WORDS = (60, 300)


def expand(case: Case, engine: Engine, validate: Callable[[Case], object]) -> list[Case]:
    """The cases of the set that a case stands for, with its fields, but for those that the model cannot take."""
    kind = engine.kind.name
    if kind not in (CHAT, EMBEDDING, *VISUAL_KINDS):
        raise SetupError(f"there are no built-in prompts for a {kind} model; give inputs with --file")
    cases = []
    refusal = None
    for name, item in _SETS[case.prompt_set](engine).items():
        fields = case.fields if isinstance(item, str) else {key: case.fields[key] for key in case.fields.keys() - item}
        member = Case(item, fields, f"{case.prompt_set}/{name}")
        try:
            validate(member)
            cases.append(member)
        except InvalidRequestError as error:  # such as a prompt that is longer than the context
            refusal = error
    if not cases:
        raise InvalidRequestError(f"this model takes none of the prompts of the set {case.prompt_set}: {refusal}")
    return cases


def parse_names(names: str | None) -> list[str]:
    if names is None:
        return []
    chosen = list(_SETS) if names.strip() == "all" else [name.strip() for name in names.split(",")]
    for name in chosen:
        if name not in _SETS:
            raise SetupError(f"--prompt-set is all, or any of {', '.join(_SETS)}; not {name!r}")
    return list(dict.fromkeys(chosen))


Inputs = dict[str, str | dict[str, object]]


def _basic(engine: Engine) -> Inputs:
    texts = SCENES if engine.kind.name in VISUAL_KINDS else QUESTIONS
    return {str(number): text for number, text in enumerate(texts, 1)}


def _long(engine: Engine) -> Inputs:
    if engine.kind.name not in VISUAL_KINDS:
        return _of_lengths(engine, _LONG_LENGTHS)
    words = ", and ".join(SCENES).split()
    return {f"{count} words": " ".join(islice(cycle(words), count)) for count in _LONG_SCENE_WORDS}


def _sizes(engine: Engine) -> Inputs:
    if engine.kind.name not in VISUAL_KINDS:
        return _of_lengths(engine, _ODD_LENGTHS)
    pairs = zip(_ODD_SHAPES, SCENES, strict=False)
    return {
        f"{width}x{height}": {"prompt": scene, "width": width, "height": height} for (width, height), scene in pairs
    }


def _of_lengths(engine: Engine, lengths: tuple[int, ...]) -> Inputs:
    """Prompts of just so many tokens. They are the start of a numbered log, so that no two of their pages are equal."""
    entries = zip(range(1, max(lengths) // 8 + 2), cycle(QUESTIONS), cycle(SCENES))
    text = "".join(f"Entry {number}: {question} Picture: {scene}.\n" for number, question, scene in entries)
    field = "prompt" if engine.kind.name == CHAT else "input"
    tokens = engine.tokenize({field: text})
    fitting = [length for length in lengths if length < tokens.max_model_len] or [tokens.max_model_len * 3 // 4]
    return {f"{length} tokens": {field: tokens.ids[:length]} for length in fitting}


_SETS: dict[str, Callable[[Engine], Inputs]] = {
    "basic": _basic,
    "long": _long,
    "scripts": lambda engine: dict(_SCRIPTS),
    "sizes": _sizes,
}
