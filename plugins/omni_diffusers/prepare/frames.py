"""Settles a video's frame count and frame rate."""

from typing import Any

from omni_core import InvalidRequestError, VideoRequest
from omni_diffusers.prepare.meta_pipeline import Outline
from omni_diffusers.prepare.sizes import nearest_valid

_USUAL_FPS = 24
# By the start of the class name, for the families that take no frame rate and were not made for the usual one.
_FAMILY_FPS = {
    "Allegro": 15,
    "AnimateDiff": 8,
    "AnyFlow": 16,
    "ChronoEdit": 16,
    "CogVideoX": 8,
    "Cosmos2_5_Predict": 16,
    "EasyAnimate": 8,
    "HunyuanVideoFramepack": 30,
    "Latte": 8,
    "Mochi": 30,
    "Sana": 16,
    "Wan": 16,
}


def settle_frames(outline: Outline, request: VideoRequest, arguments: dict[str, Any]) -> dict[str, Any]:
    """The `num_frames` and `fps` that will come out. `arguments` gains whatever makes it so."""
    assert outline.frames_parameter is not None
    rate_parameter = next((name for name in ("fps", "frame_rate") if name in outline.parameters), "")
    fps = request.fps or outline.default(rate_parameter) or outline.default("target_fps") or _family_fps(outline)
    if rate_parameter and request.fps:
        arguments[rate_parameter] = request.fps

    step = _frame_step(outline)
    frames = request.num_frames
    if frames is None and request.seconds:
        frames = max(round((request.seconds * fps - 1) / step) * step + 1, 1)
    if frames is None:
        return {"num_frames": outline.default(outline.frames_parameter), "fps": fps}
    arguments[outline.frames_parameter] = frames
    return {"num_frames": frames, "fps": fps}


def check_frame_grid(outline: Outline, arguments: dict[str, Any]) -> None:
    """Refuse a frame count that the VAE would round."""
    if outline.frames_parameter not in arguments:
        return
    frames, step = arguments[outline.frames_parameter], _frame_step(outline)
    if (frames - 1) % step:
        options = nearest_valid(frames, step, offset=1)
        raise InvalidRequestError(f"{outline.name} makes {step}k + 1 frames; use num_frames {options}")


def _frame_step(outline: Outline) -> int:
    names = ("vae_scale_factor_temporal", "vae_temporal_compression_ratio", "vae_temporal_scale_factor")
    return outline.attribute(*names) or 1


def _family_fps(outline: Outline) -> int:
    if outline.name.startswith("Wan") and outline.pipeline.config.get("expand_timesteps"):  # Wan2.2 TI2V
        return 24
    if outline.name.startswith("CogVideoX") and outline.config.get("patch_size_t"):  # CogVideoX 1.5
        return 16
    return next((fps for family, fps in _FAMILY_FPS.items() if outline.name.startswith(family)), _USUAL_FPS)
