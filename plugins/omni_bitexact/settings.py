"""The setting `bit_exact`, and the settings that it cannot keep its promise with."""

from typing import Literal

from pydantic import Field

from omni_core import AffectsNumbers, Settings, SettingsSection, SetupError

DigestVersion = Literal["v1", "v2", "v3"]
_CONFLICTS = {
    "quantization": "its kernels round in their own ways",
    "compile": "a compiler reorders arithmetic",
    "host_ops": "those ops would leave the defined arithmetic",
    "allow_vae_tiling": "the picture would then depend on the free memory; vae_use_tiling always uses tiles",
}


class BitExactSettings(SettingsSection):
    """This plugin's section of the settings."""

    title = "Same results"

    bit_exact: AffectsNumbers[bool] = Field(False, description="The same bits on any device, at some cost in speed.")
    digest_version: AffectsNumbers[DigestVersion | None] = Field(
        None, description="v1, v2 or v3, to compare with stored digests. Default: the earliest that suits the model."
    )


def require_compatible(settings: Settings) -> None:
    if settings.dtype != "float32":
        raise SetupError(
            f"bit_exact computes in float32, and dtype is {settings.dtype}; leave dtype unset. "
            "Weights that are stored in half precision keep their size all the same"
        )
    values = settings.affecting_numbers()
    for name, reason in _CONFLICTS.items():
        if values.get(name):
            raise SetupError(f"bit_exact cannot be used with {name}, as {reason}; set only one")
