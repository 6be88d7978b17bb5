"""Checks a request's prompts, guidance and steps, and fills in the pipeline's defaults for them."""

from functools import partial

from omni_core import InvalidRequestError
from omni_core.sdk import prefix_over_limit
from omni_diffusers.model.samplers import count_custom_steps, make_scheduler
from omni_diffusers.payload import Arguments, VisualRequest
from omni_diffusers.prepare.meta_pipeline import MetaPipeline

# The fields of a request that are parameters of a pipeline, under the same names.
_DIRECT_FIELDS = ("prompt", "negative_prompt", "num_inference_steps", "guidance_scale", "true_cfg_scale", "strength")


def direct_arguments(meta: MetaPipeline, request: VisualRequest) -> Arguments:
    """The fields that go to the pipeline as they are. This raises for one that the pipeline does not take."""
    arguments = {}
    for name in _DIRECT_FIELDS:
        value = getattr(request, name, None)
        if value is None:
            continue
        if name not in meta.parameters:
            accepted = ", ".join(field for field in _DIRECT_FIELDS if field in meta.parameters)
            raise InvalidRequestError(f"{meta.name} takes no {name}; it takes {accepted}")
        arguments[name] = value
    return arguments


def effective_fields(meta: MetaPipeline, request: VisualRequest, arguments: Arguments) -> Arguments:
    """The values that the direct fields will have when the pipeline is called with these arguments.

    This raises if a required argument is missing, or if the pipeline would ignore or fail on one that is given.
    """
    _check_required(meta, arguments)
    effective = {}
    for name in _DIRECT_FIELDS:
        value = arguments.get(name, meta.default(name))
        if value is not None:
            effective[name] = value

    _check_guidance(meta, arguments, effective)
    if "true_cfg_scale" in meta.parameters and "negative_prompt" not in arguments and "true_cfg_scale" not in arguments:
        effective["true_cfg_scale"] = 1.0  # whatever its default, it has no effect without a negative prompt
    effective["num_inference_steps"] = _count_steps(meta, request, arguments, effective)
    return effective


def check_prompt_length(meta: MetaPipeline, name: str, arguments: Arguments) -> None:
    """Refuse the prompt of this name if no text encoder would read all of it."""
    prompt = arguments.get(name)
    if not prompt or not meta.tokenizers:
        return
    limits = [tokenizer.model_max_length for tokenizer in meta.tokenizers]
    limits[-1] = arguments.get("max_sequence_length") or meta.default("max_sequence_length") or limits[-1]
    for tokenizer, limit in zip(meta.tokenizers, limits, strict=True):
        encode = partial(tokenizer.encode, verbose=False)
        prefix = prefix_over_limit(prompt, limit, encode)
        num_tokens = len(encode(prefix))
        if num_tokens <= limit:
            return
    count = str(num_tokens) if prefix == prompt else f"over {num_tokens}"
    raise InvalidRequestError(f"{name} has {count} tokens, and the model reads {limit}; shorten it")


def _check_required(meta: MetaPipeline, arguments: Arguments) -> None:
    if "prompt" in meta.parameters and "prompt" not in arguments:
        raise InvalidRequestError(f"{meta.name} needs a prompt")
    for name in meta.required_parameters:
        if name not in arguments and name not in meta.picture_parameters.names():
            raise InvalidRequestError(f"{meta.name} needs {name} in extra_params")


def _check_guidance(meta: MetaPipeline, arguments: Arguments, effective: Arguments) -> None:
    """Refuse a negative prompt or a guidance scale that the pipeline would ignore.

    In a pipeline that has a `true_cfg_scale`, such as Flux, that is the scale which weighs the negative prompt. Its
    `guidance_scale` is an input of the denoiser, which only some models have.
    """
    has_true_cfg = "true_cfg_scale" in meta.parameters
    scale_name = "true_cfg_scale" if has_true_cfg else "guidance_scale"

    if arguments.get("negative_prompt"):  # nothing is lost if an empty one is ignored
        can_embed_guidance = hasattr(meta.pipeline, "get_guidance_scale_embedding")
        if can_embed_guidance and meta.denoiser_config.get("time_cond_proj_dim"):
            raise InvalidRequestError("this model has its guidance distilled in, and would ignore negative_prompt")
        if scale_name in effective and not meta.uses_negative_prompt(scale_name, effective[scale_name]):
            raise InvalidRequestError(f"negative_prompt would be ignored; set {scale_name} above 1")

    if has_true_cfg:
        if "negative_prompt" not in arguments and arguments.get("true_cfg_scale", 0) > 1:
            raise InvalidRequestError("true_cfg_scale would be ignored; give a negative_prompt too, which may be empty")
        if not meta.denoiser_config.get("guidance_embeds") and arguments.get("guidance_scale", 0) > 1:
            raise InvalidRequestError("this model would ignore guidance_scale; use true_cfg_scale and negative_prompt")


def _count_steps(meta: MetaPipeline, request: VisualRequest, arguments: Arguments, effective: Arguments) -> int:
    """The number of steps, which `timesteps` or `sigmas` may set. This raises if the sampler cannot take them."""
    steps = effective.get("num_inference_steps")
    for name in ("sigmas", "timesteps"):
        if name in arguments:
            scheduler = make_scheduler(meta.pipeline, request.sampler, request.flow_shift)
            steps = count_custom_steps(scheduler, name, arguments[name])
    if steps is None:
        raise InvalidRequestError(f"{meta.name} has no default for num_inference_steps; give one")
    if request.num_inference_steps not in (None, steps):
        raise InvalidRequestError(f"num_inference_steps would be ignored, as extra_params makes {steps} steps")

    strength_rounds_down = meta.check_sampling(request.sampler, request.flow_shift, steps)
    strength = effective.get("strength", 1)
    if strength_rounds_down and steps * strength < 1:
        raise InvalidRequestError(
            f"strength {strength} leaves none of {steps} steps; use a higher strength or more num_inference_steps"
        )
    return steps
