"""Parity's section of the settings."""

from pydantic import Field

from omni_core import AffectsNumbers, SettingsSection


class ParitySettings(SettingsSection):
    title = "Same results"

    host_ops: AffectsNumbers[str | None] = Field(
        None, description="Ops to compute on the host, as a parity report names them: A,B."
    )
    float32_modules: AffectsNumbers[str | None] = Field(
        None, pattern=r"[^,\s]", description="Modules to keep in float32, as a parity report names them: A,B."
    )
