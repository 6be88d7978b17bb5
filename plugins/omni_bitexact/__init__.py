"""Gives a request the same bits on any device. This module has the hooks, and imports nothing heavy."""

import omni_core
from omni_core import Command, hookimpl

OMNI_INTERFACE = 2


@hookimpl
def omni_settings() -> "list[type[omni_core.SettingsSection]]":
    from omni_bitexact.settings import BitExactSettings

    return [BitExactSettings]


@hookimpl(trylast=True)  # so that it sees the weights as other transforms have left them
def omni_transforms(settings: "omni_core.Settings") -> "list[omni_core.ModelTransform]":
    from omni_bitexact.settings import BitExactSettings, require_compatible

    section = settings.section(BitExactSettings)
    if not section.bit_exact:
        if section.digest_version:
            raise omni_core.SetupError("digest_version needs bit_exact, without which there are no digests")
        return []
    require_compatible(settings)
    from omni_bitexact.transform import BitExact

    return [BitExact(uses_kernels=settings.tuned)]


@hookimpl
def omni_commands() -> list[Command]:
    return [Command("verify", "Make a bit-exact result again, and compare its bits.", "omni_bitexact.verify:verify")]
