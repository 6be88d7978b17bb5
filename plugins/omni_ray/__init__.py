"""The hooks of the Ray executor."""

import omni_core
from omni_core import hookimpl

OMNI_INTERFACE = 2


@hookimpl
def omni_executors() -> "list[type[omni_core.Executor]]":
    from omni_ray.executor import RayExecutor

    return [RayExecutor]


@hookimpl
def omni_settings() -> "list[type[omni_core.SettingsSection]]":
    from omni_ray.settings import RaySettings

    return [RaySettings]
