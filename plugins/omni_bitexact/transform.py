"""The transform behind `bit_exact`. It changes how a model is computed, and none of its values."""

import json
from contextlib import AbstractContextManager

from torch import nn

from omni_bitexact.arithmetic.routes import PLAIN_HOST
from omni_bitexact.digest import VERSION, Digest, values_hash, weights_fingerprint
from omni_bitexact.mode import exact_arithmetic
from omni_bitexact.narrow_weight import narrow_weights
from omni_bitexact.numpy_functions import patch_schedulers
from omni_bitexact.self_check import choose_routes
from omni_core import InvalidRequestError, ModelTransform, Output, Request, RunnerSpec, SetupError

_DEFINED_NOISE = ("host", "cpu", "portable")


class BitExact(ModelTransform):
    """Computes every op by the definition, and gives each output its digest."""

    name = "bit_exact"
    lossy = False
    defines_arithmetic = True

    def __init__(self, uses_kernels: bool) -> None:
        self._uses_kernels = uses_kernels
        self._routes = PLAIN_HOST
        self._weights = ""

    def describe(self) -> str:
        return f"bit-exact arithmetic {VERSION}"

    def check_request(self, request: Request) -> None:
        stream = getattr(request, "generator_device", "host")
        if stream not in _DEFINED_NOISE:
            raise InvalidRequestError(f"bit_exact cannot use generator_device {stream!r}; use 'host' or 'portable'")

    def before_loading(self, spec: RunnerSpec) -> None:
        self._routes = choose_routes(spec.platform, spec.device_index, self._uses_kernels)
        if "matmul" in self._routes.trusted:
            self.exact_kernels = self._routes.kernels
        index, num_stages = spec.stage
        if index == num_stages - 1:  # only the last stage has outputs
            self._weights = weights_fingerprint(spec)

    def apply(self, component: str, module: nn.Module) -> None:
        if any(type(weight) is not nn.Parameter for weight in module.parameters()):
            raise SetupError(f"bit_exact cannot be used, as the weights of the {component} are stored quantized")
        if type(module).__module__.startswith("diffusers"):
            patch_schedulers()
        narrow_weights(module)

    def context(self) -> AbstractContextManager[object]:
        return exact_arithmetic(self._routes)

    def reference_context(self) -> AbstractContextManager[object]:
        return exact_arithmetic(PLAIN_HOST)

    def finish_output(self, output: Output) -> None:
        output.digest = str(Digest(VERSION, self._weights, values_hash(output)))
        if output.image and "omni" in output.image.info:
            output.image.info["omni"] = json.dumps({**json.loads(output.image.info["omni"]), "digest": output.digest})
