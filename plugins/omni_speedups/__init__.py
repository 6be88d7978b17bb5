"""Speed-ups that a user may ask for: quantisation, a step cache and compilation. This module has the hooks.

Each is a transform, which is built beside the engine and applied in a worker.
"""

import omni_core
from omni_core import hookimpl

OMNI_INTERFACE = 2


@hookimpl
def omni_settings() -> "list[type[omni_core.SettingsSection]]":
    from omni_speedups.settings import SpeedupSettings

    return [SpeedupSettings]


@hookimpl(trylast=True)  # so that other transforms see float weights and plain modules
def omni_transforms(settings: "omni_core.Settings") -> "list[omni_core.ModelTransform]":
    from omni_speedups.settings import SpeedupSettings

    chosen = settings.section(SpeedupSettings)
    transforms: list[omni_core.ModelTransform] = []
    if chosen.quantization:
        from omni_speedups.quantization import Quantization

        is_whole_model = settings.pipeline_parallel_size == 1
        transforms.append(Quantization(chosen.quantization, chosen.exempt_patterns(), is_whole_model))
    if chosen.step_cache not in (None, "none"):
        from omni_speedups.step_cache import DefaultStepCache

        transforms.append(DefaultStepCache(str(chosen.step_cache)))
    if chosen.compile:
        from omni_speedups.compilation import Compilation

        transforms.append(Compilation(chosen.compile_limit))
    return transforms
