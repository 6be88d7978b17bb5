"""How parity computes beside a device that it does not trust.

Parity's own arithmetic, such as a sketch, is an *instrument*. An instrument runs on the device only after it has given
the host's result there, and otherwise on a copy on the host. Copies to the host are tested in the same way.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from omni_core import Platform
from omni_core.sdk import QuantizedWeight, TrialError, trial_failure

HOST = torch.device("cpu")
Download = Callable[[Tensor], Tensor]  # a way to copy a tensor to the host

_TRIAL_SHAPE = (37, 53)
_LARGE_TRIAL_SHAPE = (521, 257)  # some devices copy large tensors by other means than small ones


class Instrument(NamedTuple):
    """A computation of parity's own, as a function that exercises it on any matrix."""

    name: str  # for the report, such as "sketches"
    trial: Callable[[Tensor], Tensor]
    tolerance: float = 0.0  # the relative error that a sound device may make in the trial


class Backend:
    """What parity knows of the device under test. A script has no platform, and gets one without."""

    def __init__(self, platform: Platform | None = None, index: int = 0) -> None:
        self._platform = platform
        self._index = index
        self.references: Mapping[str, Callable[..., object]] = platform.kernels().host_references() if platform else {}
        self.remarks: list[str] = []  # which self-tests failed, and what was done about it
        self.transfer_fault: str | None = None  # set if no way of copying gives back the values that were sent
        self._downloads: dict[tuple[torch.device, torch.dtype], Download] = {}
        self._trials: dict[tuple[Instrument, torch.device, torch.dtype], bool] = {}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Make this the backend that the functions of this module use, on this thread."""
        previous = _thread.backend
        _thread.backend = self
        try:
            yield
        finally:
            _thread.backend = previous

    def host_context(self) -> AbstractContextManager[object]:
        return self._platform.host_context() if self._platform else nullcontext()

    @contextmanager
    def forked_generators(self, devices: set[torch.device]) -> Iterator[None]:
        """Undo the block's draws from torch's global generators: the host's, and those of the devices in use."""
        with ExitStack() as restoration:
            with unwatched():
                if self._platform:
                    state = self._platform.get_rng_state(self._index)
                    restoration.callback(self._platform.set_rng_state, self._index, state)
                else:
                    restoration.callback(torch.set_rng_state, torch.get_rng_state())
                    for device in devices - {HOST}:
                        with suppress(AttributeError, TypeError):  # not every backend works as `torch.cuda` does
                            vendor = getattr(torch, device.type)
                            restoration.callback(vendor.set_rng_state, vendor.get_rng_state(device.index), device.index)
            yield

    def download(self, device: torch.device, dtype: torch.dtype) -> Download:
        """The quickest way to the host that brings known values back from a device unchanged."""
        if device == HOST:
            return _directly
        if (device, dtype) not in self._downloads:
            self._downloads[device, dtype] = self._find_download(device, dtype)
        return self._downloads[device, dtype]

    def _find_download(self, device: torch.device, dtype: torch.dtype) -> Download:
        for download in (_directly, through_fresh_copy, _through_lists):
            if not trial_failure(partial(_try_download, download, device, dtype)):
                if download is not _directly:
                    self._remark(f"a plain copy from {device} failed its self-test, so parity copied by other means")
                return download
        self.transfer_fault = f"values of {dtype} change on their way to {device} and back"
        return _directly

    def passes(self, instrument: Instrument, device: torch.device, dtype: torch.dtype) -> bool:
        """Whether an instrument gives the host's result on a device, for tensors of one dtype."""
        key = (instrument, device, dtype)
        if key not in self._trials:
            if trial_failure(partial(_try_instrument, instrument, device, dtype)):
                self.distrust(instrument, device, dtype, "failed their self-test")
            self._trials.setdefault(key, True)
        return self._trials[key]

    def distrust(self, instrument: Instrument, device: torch.device, dtype: torch.dtype, reason: str) -> None:
        self._trials[instrument, device, dtype] = False
        self._remark(f"parity's {instrument.name} {reason} on {device}, so it did without the device for those")

    def _remark(self, text: str) -> None:
        if text not in self.remarks:
            self.remarks.append(text)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.backend = Backend()
        self.is_unwatched = False


_thread = _ThreadState()


def current_backend() -> Backend:
    return _thread.backend


def is_unwatched() -> bool:
    return _thread.is_unwatched


@contextmanager
def unwatched() -> Iterator[None]:
    """A context for parity's own work on the device. Its ops are not intercepted, cast by autocast or given gradients.

    Torch's modes stay on, because a backend may be one.
    """
    if _thread.is_unwatched:
        yield
        return
    _thread.is_unwatched = True
    try:
        with torch._C._DisableAutocast(), torch.no_grad():
            yield
    finally:
        _thread.is_unwatched = False


@contextmanager
def plain_torch() -> Iterator[None]:
    """A context for work on the host, with every mode and the backend off. Use only plain host tensors in it."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), unwatched(), _thread.backend.host_context():
        yield


def has_values(tensor: Tensor) -> bool:
    """Whether the tensor is not on the meta device. `is_meta` cannot tell: it is true of all of torchax's tensors."""
    return tensor.device.type != "meta"


def is_plain_host(tensor: Tensor) -> bool:
    """Whether this is an ordinary tensor in the host's memory, with no wrapper around it."""
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu and not torch._is_functional_tensor(tensor)


def is_packed(tensor: Tensor) -> bool:
    """Whether it is a wrapper around a weight that is kept in fewer bits. It has no memory of its own to read."""
    return isinstance(tensor, QuantizedWeight) or {"__tensor_flatten__", "dequantize"} <= vars(type(tensor)).keys()


def on_host(tensor: Tensor) -> Tensor:
    """A tensor's values on the host. The result may be the tensor itself, so it is only for reading."""
    if is_plain_host(tensor):
        return tensor
    with unwatched():
        if isinstance(tensor, QuantizedWeight):
            return expanded_on_host(tensor)
        if is_packed(tensor):
            return on_host(tensor.dequantize())
        return _thread.backend.download(tensor.device, tensor.dtype)(tensor)


def expanded_on_host(weight: QuantizedWeight, rows: Tensor | None = None) -> Tensor:
    """The values of a quantised weight, or of some rows. The host expands the codes, as the device may be wrong."""
    with unwatched():
        plain = weight.untuned()
        parts = [plain.codes, plain.scales]
        if rows is not None:
            parts = [part.index_select(0, to_device(rows, part.device)) for part in parts]
    codes, scales = map(on_host, parts)
    with plain_torch():
        return plain.expand_codes(codes, scales)


def to_host(tensor: Tensor) -> Tensor:
    """A copy of a tensor on the host."""
    if not is_plain_host(tensor):
        return on_host(tensor)
    with plain_torch():
        return tensor.detach().clone()


def to_device(values: Tensor, device: torch.device | str) -> Tensor:
    """A host tensor on a device. On the host, this is the tensor itself."""
    with unwatched():
        return values.to(device)


def works_on_device(instrument: Instrument, tensor: Tensor) -> bool:
    """Whether an instrument may run where a tensor is, which is not the host."""
    with unwatched():
        return tensor.device != HOST and _thread.backend.passes(instrument, tensor.device, tensor.dtype)


def apply(instrument: Instrument, function: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """Compute one of an instrument's functions where a tensor is or, if that cannot be trusted, on the host."""
    try:
        if not is_plain_host(tensor) and works_on_device(instrument, tensor):
            with unwatched():
                return function(tensor)
    except Exception as error:  # such as for a lack of memory, or for a layout that the self-test did not have
        _thread.backend.distrust(instrument, tensor.device, tensor.dtype, f"raised {type(error).__name__}")
    copy = on_host(tensor)
    with plain_torch():
        return function(copy)


def overwrite(tensor: Tensor, values: Tensor) -> Tensor:
    """Give a tensor the values of a host tensor, and return it. If it cannot be written to, return a new one."""
    with plain_torch():
        values = values.to(tensor.dtype, copy=True)
    with unwatched():
        replacement = to_device(values, tensor.device)
        if tensor.device == HOST or works_on_device(_WRITES, tensor):
            with suppress(RuntimeError):  # an expanded tensor cannot be written to
                tensor.detach().copy_(replacement)
                return tensor
    return replacement


def _write_through_views(matrix: Tensor) -> Tensor:
    target = matrix.clone()
    target[1:].t().detach().copy_(matrix[:-1].t())
    return target


_WRITES = Instrument("writes into tensors", _write_through_views)


# The ways to the host


def _directly(tensor: Tensor) -> Tensor:
    copy = tensor.detach().to(HOST, copy=True)
    if torch._is_functional_tensor(copy):  # from a lazy backend; the wrapper's own memory holds nothing
        torch._sync(copy)
        return torch._from_functional_tensor(copy)
    if tensor.device != HOST and type(tensor) not in (Tensor, torch.nn.Parameter):
        return copy.clone()  # a backend that is written in Python may ignore `copy`, and lend its own buffer
    return copy


def through_fresh_copy(tensor: Tensor) -> Tensor:
    """Copy a tensor to the host from a contiguous duplicate on its device."""
    return _directly(tensor.detach().clone(memory_format=torch.contiguous_format))


def _through_lists(tensor: Tensor) -> Tensor:
    values = tensor.tolist()
    with plain_torch():
        return torch.tensor(values, dtype=tensor.dtype).reshape(tensor.shape)


# The self-tests


def _known_values(shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
    """A matrix whose elements use all the bits of their dtype, and differ from their neighbours."""
    with plain_torch():
        values = torch.arange(shape[0] * shape[1], dtype=torch.float64) * 0.6180339887 % 7
        return values.reshape(shape).to(dtype)


def _try_download(download: Download, device: torch.device, dtype: torch.dtype) -> None:
    for shape in (_TRIAL_SHAPE, _LARGE_TRIAL_SHAPE):
        values = _known_values(shape, dtype)
        sent = to_device(values, device)
        for view in (lambda matrix: matrix, lambda matrix: matrix.t(), lambda matrix: matrix[1:, ::2]):
            returned = download(view(sent))
            with plain_torch():
                _require_close(returned, view(values), tolerance=0)


def _try_instrument(instrument: Instrument, device: torch.device, dtype: torch.dtype) -> None:
    values = _known_values(_TRIAL_SHAPE, dtype)
    result = on_host(instrument.trial(to_device(values, device)))
    with plain_torch():
        _require_close(result, instrument.trial(values), instrument.tolerance)


def _require_close(actual: Tensor, expected: Tensor, tolerance: float) -> None:
    wide = torch.complex128 if expected.is_complex() else torch.float64
    is_alike = (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if not (is_alike and (actual.to(wide) - expected.to(wide)).norm() <= tolerance * expected.to(wide).norm()):
        raise TrialError("it does not give the host's result")
