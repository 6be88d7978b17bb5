"""Resolves a video's frame count and frame rate."""

from omni_core import InvalidRequestError, VideoRequest
from omni_diffusers.payload import Arguments
from omni_diffusers.prepare.meta_pipeline import MetaPipeline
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


def resolve_frames(meta: MetaPipeline, request: VideoRequest, arguments: Arguments) -> dict[str, object]:
    """Return the `num_frames` and `fps` that the video will have, and add to `arguments` what makes it so."""
    assert meta.frames_parameter is not None
    rate_parameter = "fps" if "fps" in meta.parameters else "frame_rate"
    fps = request.fps or meta.default(rate_parameter) or meta.default("target_fps") or _family_fps(meta)
    if request.fps and rate_parameter in meta.parameters:
        arguments[rate_parameter] = request.fps

    num_frames = request.num_frames
    if num_frames is None and request.seconds:
        step = _frame_step(meta)
        num_steps = round((request.seconds * fps - 1) / step)
        num_frames = max(num_steps * step + 1, 1)
    if num_frames is None:
        return {"num_frames": meta.default(meta.frames_parameter), "fps": fps}
    arguments[meta.frames_parameter] = num_frames
    return {"num_frames": num_frames, "fps": fps}


def check_frame_grid(meta: MetaPipeline, arguments: Arguments) -> None:
    """Refuse a frame count that the VAE would round."""
    if meta.frames_parameter not in arguments:
        return
    num_frames = arguments[meta.frames_parameter]
    step = _frame_step(meta)
    if (num_frames - 1) % step:
        options = nearest_valid(num_frames, step, offset=1)
        raise InvalidRequestError(f"{meta.name} makes {step}k + 1 frames; use num_frames {options}")


def _frame_step(meta: MetaPipeline) -> int:
    """How many frames the VAE makes of each latent frame after the first."""
    names = ("vae_scale_factor_temporal", "vae_temporal_compression_ratio", "vae_temporal_scale_factor")
    return meta.first_attribute(*names) or 1


def _family_fps(meta: MetaPipeline) -> int:
    """The frame rate that the model was trained for, which its files do not state."""
    if meta.name.startswith("Wan") and meta.pipeline.config.get("expand_timesteps"):  # Wan2.2 TI2V
        return 24
    if meta.name.startswith("CogVideoX") and meta.denoiser_config.get("patch_size_t"):  # CogVideoX 1.5
        return 16
    for family, fps in _FAMILY_FPS.items():
        if meta.name.startswith(family):
            return fps
    return _USUAL_FPS
