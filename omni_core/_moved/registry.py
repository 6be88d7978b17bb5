from omni_core.startup.registry import Registry, get_platform
