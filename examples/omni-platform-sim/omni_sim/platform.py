"""The platform of the simulated accelerator. This is the file that a vendor writes."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pydantic import ByteSize, Field

from omni_core import (
    AttentionBackend,
    DeviceLostError,
    DeviceOutOfMemoryError,
    GeneratorNoise,
    Kernels,
    NoiseSource,
    OmniError,
    Settings,
    SettingsSection,
    SideStream,
)
from omni_core.sdk import CudaLikePlatform, ExactKernels, capture_torch_graph

if TYPE_CHECKING:
    from torch import Tensor


class SimSettings(SettingsSection):
    title = "Simulated device"

    sim_memory: ByteSize = Field(ByteSize(4 * 2**30), gt=0, description="Of each simulated device, such as 64MiB.")
    sim_kill_switch: Path | None = Field(None, description="A simulated device is lost when this file appears.")
    sim_step_seconds: float = Field(0, ge=0, le=60, description="How long each graph keeps a simulated device busy.")
    sim_faults: str | None = Field(None, description="Faults to plant in the simulated devices: A,B@INDEX.")
    sim_profile: Literal["ascend"] | None = Field(None, description="Give the simulated device a real one's limits.")


class SimPlatform(CudaLikePlatform):
    name = "sim"
    auto_priority = None  # leave this out for real hardware, which `auto` should take
    torch_extension = "omni_sim.backend"

    def discover(self) -> list[str]:
        return ["Simulated accelerator 0", "Simulated accelerator 1"]

    def activate(self, settings: Settings) -> None:
        from omni_sim import ascend, backend, driver  # importing the backend registers the device with torch

        sim_settings = settings.section(SimSettings)
        driver.configure(sim_settings.sim_memory, sim_settings.sim_kill_switch, sim_settings.sim_step_seconds)
        backend.plant(sim_settings.sim_faults)
        ascend.enable(sim_settings.sim_profile == "ascend")

    def translate_error(self, error: BaseException) -> OmniError | None:
        text = str(error)
        if "SIM-E900" in text:  # test for a dead device first: its message may speak of memory too
            return DeviceLostError(text)
        sizes = re.search(r"SIM-E100 .* want=(\d+) left=(\d+) pool=(\d+)", text)
        if sizes:
            out_of_memory = DeviceOutOfMemoryError(text)
            out_of_memory.requested_bytes = int(sizes[1])
            out_of_memory.free_bytes = int(sizes[2])
            out_of_memory.total_bytes = int(sizes[3])
            return out_of_memory
        return super().translate_error(error)

    def device_noise(self, seed: int, index: int) -> NoiseSource:
        # The default is torch.Generator("sim"), which a device that is written in Python cannot have.
        return GeneratorNoise(self.name, self.module.native_seed(seed), "cpu")  # `self.module` is `torch.sim`

    def pin(self, tensor: "Tensor") -> "Tensor":
        from omni_sim.transfers import pin

        return pin(tensor)

    def side_stream(self, index: int) -> SideStream:
        from omni_sim.transfers import SimSideStream

        return SimSideStream(index)

    def record_event(self, index: int) -> Callable[[], object]:
        return self.module.Event().record(index).synchronize

    def kernels(self) -> Kernels:
        return SimKernels()


class SimKernels(Kernels):
    graphs_by_default = True

    def attention_backend(self, settings: Settings) -> AttentionBackend:
        from omni_sim.attention import PagedAttention

        return PagedAttention()

    def linear_kernel(self) -> "Callable[[Tensor, Tensor, Tensor | None], Tensor]":
        from torch.nn.functional import linear

        return linear

    def experts_kernel(self, weight: "Tensor") -> "Callable[[Tensor, Tensor, Tensor], Tensor]":
        from omni_sim.backend import experts_linear

        return experts_linear

    def exact_kernels(self) -> ExactKernels | None:
        from omni_sim import ascend, exact

        return None if ascend.is_enabled else exact.SimExactKernels()

    def capture_graph(self, index: int, work: Callable[[], object]) -> Callable[[], object]:
        from omni_sim import driver, graphs

        return capture_torch_graph(driver, graphs.SimGraph(), work)
