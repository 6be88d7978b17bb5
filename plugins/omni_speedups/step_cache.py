"""The transform behind the setting `step_cache`.

A step cache belongs to one request, so the pipeline's runner makes it from the request's field of the same name. This
transform supplies that field's default, and declares it as a lossy change.
"""

from torch import nn

from omni_core import ModelTransform


class DefaultStepCache(ModelTransform):
    """Gives a step cache to every request that does not choose one itself."""

    name = "step_cache"

    def __init__(self, choice: str) -> None:
        self._choice = choice

    def describe(self) -> str:
        return f"{self._choice}, unless a request says otherwise"

    def request_defaults(self) -> dict[str, object]:
        return {"step_cache": self._choice}

    def apply(self, component: str, module: nn.Module) -> None:
        """The weights stay as they are."""
