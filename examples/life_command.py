"""A third-party command, `omni life`, for the runner in life_runner.py. Its flags come from the request's fields."""

from life_runner import LifeRequest

from omni_core import Command, Omni, hookimpl
from omni_core.sdk import progress_bar, with_flags

OMNI_INTERFACE = 2


@with_flags(LifeRequest)
def life(request: dict[str, object], settings: dict[str, object]) -> None:
    with Omni("life", **settings) as omni, progress_bar("Playing") as on_progress:
        [result] = omni.generate(request, on_progress=on_progress)
    for output in result.outputs:
        print(output.data["population"])


@hookimpl
def omni_commands() -> list[Command]:
    return [Command("life", "Play Conway's Life, and print how many cells are left.", f"{__name__}:life")]
