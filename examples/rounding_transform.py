"""A third-party transform, which shows what a model would lose if its linear layers had weights of a few bits.

It adds the setting `rounding_bits`. The weights stay in float32, so the model gets no smaller and no faster.
"""

import sys
from typing import TYPE_CHECKING

from pydantic import Field

import omni_core as oc

if TYPE_CHECKING:
    import torch

OMNI_INTERFACE = 2


class RoundingSettings(oc.SettingsSection):
    rounding_bits: oc.AffectsNumbers[int | None] = Field(None, ge=2, le=16, description="Round weights to these bits.")


class RoundWeights(oc.ModelTransform):
    name = "rounding"
    lossy = True

    def __init__(self, bits: int) -> None:
        self.bits = bits

    def describe(self) -> str:
        return f"linear weights rounded to {self.bits} bits"

    def apply(self, component: str, module: "torch.nn.Module") -> None:
        import torch  # a plugin is imported even for `omni --help`, so torch waits until it is needed

        largest_level = 2 ** (self.bits - 1) - 1
        for layer in module.modules():
            if isinstance(layer, torch.nn.Linear):
                scale = layer.weight.abs().amax(dim=1, keepdim=True).clamp(min=1e-12) / largest_level
                # A new parameter leaves an embedding that is tied to this layer as it was.
                layer.weight = torch.nn.Parameter((layer.weight / scale).round() * scale, requires_grad=False)


@oc.hookimpl
def omni_settings() -> list[type[oc.SettingsSection]]:
    return [RoundingSettings]


@oc.hookimpl
def omni_check_settings(settings: oc.Settings) -> None:
    if settings.section(RoundingSettings).rounding_bits and settings.dtype != "float32":
        raise oc.SetupError(
            f"rounding_bits needs dtype float32, because {settings.dtype} would round the weights again"
        )


@oc.hookimpl
def omni_transforms(settings: oc.Settings) -> list[oc.ModelTransform]:
    bits = settings.section(RoundingSettings).rounding_bits
    if bits is None:
        return []
    return [RoundWeights(bits)]


if __name__ == "__main__":
    with oc.Omni("HuggingFaceTB/SmolLM2-135M-Instruct", plugins=[sys.modules[__name__]], rounding_bits=6) as omni:
        [result] = omni.chat("Why is the sky blue?", max_tokens=40, temperature=0)
    print(f"{result.transforms[0].description}: {result.text}")
