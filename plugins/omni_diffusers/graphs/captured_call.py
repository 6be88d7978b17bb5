"""One shape of denoiser call as a device graph, with the buffers that it reads and writes."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from omni_core import RunnerSpec
from omni_core.sdk import TrialError
from omni_diffusers.batching.arguments import is_plain, tensors_in
from omni_diffusers.batching.denoiser_call import DenoiserCall
from omni_diffusers.graphs.outside_tensors import tensors_read_by


class CapturedCall:
    """Makes calls whose tensors have the shapes of the first, and whose other arguments are the same."""

    def __init__(self, call: DenoiserCall, expected: object, spec: RunnerSpec) -> None:
        """Capture a call. This raises unless the graph gives every bit of `expected`, the denoiser's own output."""
        if not is_plain(tree_leaves(expected)):
            raise TrialError("the denoiser returns objects other than tensors and plain values")
        # A tensor of the host gets a buffer on the device too, or the graph would keep its first value for good.
        make_buffer = partial(torch.empty_like, device=spec.platform.device(spec.device_index))
        buffered = replace(call, arguments=tree_map_only(Tensor, make_buffer, call.arguments))
        self._inputs = tensors_in(buffered.arguments)
        self._output = tree_map_only(Tensor, make_buffer, expected)
        work = partial(_forward_into, buffered, tensors_in(self._output))

        self._load(call)
        # A graph keeps no tensor alive, and a denoiser may drop one, such as the rotary table of an earlier size.
        self._kept_alive = tensors_read_by(buffered.forward)
        self._launch = spec.platform.kernels().capture_graph(spec.device_index, work)

        for buffer in tensors_in(self._output):  # so that a graph that writes nothing cannot pass
            buffer.zero_()
        if not all(map(torch.equal, tensors_in(self.forward(call)), tensors_in(expected))):
            raise TrialError("its output is not the denoiser's own, to the bit")

    def forward(self, call: DenoiserCall) -> object:
        """Queue the call, and return its output, which no later launch changes."""
        self._load(call)
        self._launch()
        return tree_map_only(Tensor, torch.clone, self._output)

    def _load(self, call: DenoiserCall) -> None:
        for buffer, tensor in zip(self._inputs, tensors_in(call.arguments), strict=True):
            if tensor.is_cpu and tensor.numel() == 1:
                buffer.fill_(tensor.item())  # a copy would make the host wait
            else:
                buffer.copy_(tensor)


def _forward_into(call: DenoiserCall, buffers: list[Tensor]) -> None:
    for buffer, tensor in zip(buffers, tensors_in(call.forward()), strict=True):
        buffer.copy_(tensor)
