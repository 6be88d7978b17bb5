"""The settings of the Ray executor."""

from pydantic import Field

from omni_core import SettingsSection


class RaySettings(SettingsSection):
    """The settings of the Ray executor. They are refused under any other."""

    executor = "ray"
    title = "Ray"

    ray_address: str | None = Field(None, description="A Ray cluster to join. Default: a private one on loopback.")
    ray_placement_timeout: float = Field(30, gt=0, description="Seconds to wait for a cluster, and for its resources.")
    ray_cpus_per_worker: int | None = Field(
        None, ge=1, description="Default: a share of the cores, or 1 on a cluster of CPUs."
    )
