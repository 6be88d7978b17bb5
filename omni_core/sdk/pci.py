"""Lists the machine's PCI devices, which Linux shows whether or not they have a driver."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_PCI_DEVICES = Path("/sys/bus/pci/devices")


class PciDevice(NamedTuple):
    """The numbers that `lspci -n` prints for a device."""

    vendor_id: int
    device_id: int
    base_class: int  # such as 3 for a display controller


def pci_devices() -> list[PciDevice]:
    """The devices whose numbers can be read. There are none on a system other than Linux."""
    devices = []
    for folder in _PCI_DEVICES.glob("*"):
        with suppress(OSError, ValueError):
            vendor_id, device_id, class_code = (
                int((folder / name).read_text(), 16) for name in ("vendor", "device", "class")
            )
            devices.append(PciDevice(vendor_id, device_id, base_class=class_code >> 16))
    return devices
