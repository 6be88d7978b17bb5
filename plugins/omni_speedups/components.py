"""Tells the components of a model apart by their names."""

TEXT_MODEL = "model"  # the only component of a language model or an encoder


def is_denoiser(component: str) -> bool:
    """Whether a pipeline calls this component at each step."""
    return component.startswith(("unet", "transformer", "controlnet"))
