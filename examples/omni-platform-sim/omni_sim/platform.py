from pathlib import Path

from pydantic import ByteSize, Field

from omni_core import (
    DeviceLostError,
    DeviceOutOfMemoryError,
    GeneratorNoise,
    Memory,
    NoiseSource,
    OmniError,
    Platform,
    Settings,
    SettingsSection,
)


class SimSettings(SettingsSection):
    sim_memory: ByteSize = Field(ByteSize(4 * 2**30), gt=0, description="Of each simulated device, such as 64MiB.")
    sim_kill_switch: Path | None = Field(None, description="A simulated device is lost when this file appears.")
    sim_faults: str | None = Field(None, description="Faults to plant in the simulated device: A,B.")


class SimPlatform(Platform):
    name = "sim"
    auto_priority = None  # leave this out for real hardware, which `auto` should take
    torch_extension = "omni_sim.backend"

    def discover(self) -> list[str]:
        return ["Simulated accelerator 0", "Simulated accelerator 1"]

    def activate(self, settings: Settings) -> None:
        from omni_sim import backend  # as importing torch_npu does, this claims torch's PrivateUse1 slot

        own = settings.section(SimSettings)
        backend.driver.configure(own.sim_memory, own.sim_kill_switch)
        backend.plant(own.sim_faults)

    def memory(self, index: int) -> Memory:
        return Memory(*self.module.mem_get_info(index))

    def translate_error(self, error: BaseException) -> OmniError | None:
        text = str(error)
        if "SIM-E900" in text:  # test for a dead device first: its message may speak of memory too
            return DeviceLostError(text)
        if "SIM-E100" in text:
            full = DeviceOutOfMemoryError(text)
            sizes = dict(field.split("=") for field in text.split() if "=" in field)
            full.requested_bytes, full.free_bytes, full.total_bytes = (int(sizes[k]) for k in ("want", "left", "pool"))
            return full
        return super().translate_error(error)

    def device_noise(self, seed: int, index: int) -> NoiseSource:
        # The default is torch.Generator("sim"), which a device that is written in Python cannot have.
        return GeneratorNoise(self.name, self.module.native_seed(seed), "cpu")
