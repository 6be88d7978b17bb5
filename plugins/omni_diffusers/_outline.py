"""One pipeline without its weights: what it takes, and what it says to a call."""

import inspect
from functools import lru_cache
from typing import Any

from omni_core import InvalidRequestError
from omni_diffusers._loading import denoisers_of, private_copy
from omni_diffusers._samplers import check_steps, make_scheduler
from omni_diffusers._tasks import parameters_of


class _Checked(BaseException):
    """Stops a dry run once the pipeline has checked its inputs."""


class Outline:
    def __init__(self, pipeline: Any) -> None:
        self.pipeline, self.name = pipeline, type(pipeline).__name__
        self.parameters = parameters_of(pipeline)
        self.config = next(iter(denoisers_of(pipeline).values())).config
        self.tokenizers = [part for key, part in sorted(pipeline.components.items()) if "tokenizer" in key and part]
        # Copying schedulers would be most of what a request costs a server's process, and holds up its event loop.
        self.check_sampling = lru_cache(256)(self._check_sampling)

    def default(self, name: str) -> Any:
        value = self.parameters[name].default if name in self.parameters else None
        return value if isinstance(value, int | float) else None

    def attribute(self, *names: str) -> int | None:
        """Families of pipelines name the same number differently."""
        return next((value for name in names if (value := vars(self.pipeline).get(name))), None)

    def _check_sampling(self, sampler: str | None, flow_shift: float | None, steps: int) -> bool:
        """Whether a `strength` rounds the steps down, as it does other than in flow matching."""
        check_steps(scheduler := make_scheduler(self.pipeline, sampler, flow_shift), steps)
        return hasattr(scheduler, "alphas_cumprod")

    def dry_run(self, arguments: dict[str, Any]) -> dict[str, int]:
        """Call the pipeline as far as its own `check_inputs`, and return the size that it had settled on by then."""
        if not hasattr(self.pipeline, "check_inputs"):
            return {}
        pipeline, size = private_copy(self.pipeline), {}

        def check_and_stop(*args: Any, **kwargs: Any) -> None:
            check = self.pipeline.check_inputs
            check(*args, **kwargs)
            seen = inspect.signature(check).bind(*args, **kwargs).arguments
            size.update({name: seen[name] for name in ("width", "height") if seen.get(name)})
            raise _Checked

        pipeline.check_inputs = check_and_stop
        try:
            pipeline(**arguments, output_type="pt")
        except _Checked:
            pass
        except (ValueError, TypeError) as error:
            raise InvalidRequestError(f"{self.name} refuses the request: {error}") from None
        return size
