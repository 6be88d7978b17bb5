"""The transform behind `bit_exact`. It changes how a model is computed, and none of its values."""

import json
from contextlib import AbstractContextManager
from dataclasses import replace

from torch import nn

from omni_bitexact.arithmetic.kernel_choice import PLAIN_HOST
from omni_bitexact.digest import Digest, values_hash
from omni_bitexact.fingerprint import weights_fingerprint
from omni_bitexact.mode import exact_arithmetic
from omni_bitexact.narrow_weight import narrow_weights
from omni_bitexact.numpy_functions import patch_schedulers
from omni_bitexact.self_check import choose_kernels
from omni_core import InvalidRequestError, ModelSpec, ModelTransform, Output, Request, SetupError

_DEFINED_NOISE = ("host", "cpu", "portable")


class BitExact(ModelTransform):
    """Computes every op by the definition, and gives each output its digest."""

    name = "bit_exact"
    lossy = False
    defines_arithmetic = True

    def __init__(self, uses_kernels: bool) -> None:
        self._uses_kernels = uses_kernels
        self._choice = PLAIN_HOST
        self._spec: ModelSpec | None = None
        self._configs: dict[str, object] = {}  # of the components that have loaded
        self._fingerprint = ("", "")  # the digest's version, and its weights part

    def describe(self) -> str:
        return "bit-exact arithmetic v1"

    def check_request(self, request: Request) -> None:
        stream = getattr(request, "generator_device", "host")
        if stream not in _DEFINED_NOISE:
            raise InvalidRequestError(f"bit_exact cannot use generator_device {stream!r}; use 'host' or 'portable'")

    def before_loading(self, spec: ModelSpec) -> None:
        self._choice = choose_kernels(spec.platform, spec.device_index, self._uses_kernels)
        if "matmul" in self._choice.trusted:
            self.exact_kernels = self._choice.kernels
        self._spec = spec

    def apply(self, component: str, module: nn.Module) -> None:
        if any(type(weight) is not nn.Parameter for weight in module.parameters()):
            raise SetupError(f"bit_exact cannot be used, as the weights of the {component} are stored quantized")
        if type(module).__module__.startswith("diffusers"):
            patch_schedulers()
        narrow_weights(module)
        self._configs[component] = getattr(module, "config", None)

    def after_loading(self) -> None:
        assert self._spec is not None
        index, num_stages = self._spec.stage
        if index == num_stages - 1 and self._spec.rank == 0:  # only that worker's outputs reach the engine
            self._fingerprint = weights_fingerprint(self._spec, self._configs)

    def context(self) -> AbstractContextManager[object]:
        return exact_arithmetic(self._choice)

    def reference_context(self) -> AbstractContextManager[object]:
        return exact_arithmetic(PLAIN_HOST)

    def finish_output(self, output: Output) -> None:
        version, weights = self._fingerprint
        hashed = replace(output, audio=None) if version == "v1" and output.frames else output
        output.digest = str(Digest(version, weights, values_hash(hashed)))
        if output.image and "omni" in output.image.info:
            output.image.info["omni"] = json.dumps({**json.loads(output.image.info["omni"]), "digest": output.digest})
