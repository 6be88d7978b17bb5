"""Decodes the pictures of a conversation, and runs the model's own processor on them."""

import copy
import hashlib
import threading
from contextlib import nullcontext
from functools import cached_property
from pathlib import PurePath

import transformers
from PIL import Image
from transformers import PreTrainedConfig, PreTrainedModel, ProcessorMixin

from omni_core import InvalidRequestError, Settings
from omni_core.sdk import describe, fetch_model_files
from omni_io import decode_picture, open_picture_header, read_data_url, read_file, refusing_bad_picture
from omni_transformers.model.files import fetch_tokenizer, files_in
from omni_transformers.model.loading import load_config
from omni_transformers.prompt.control_tokens import ControlTokens
from omni_transformers.settings import TextSettings
from omni_transformers.vision.inputs import PictureInputs

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_FURTHER_FILES = ("chat_template.json", "video_preprocessor_config.json")
_TILING_SWITCHES = ("do_image_splitting", "crop_to_patches")
_USUAL_SIZE = (1024, 768)
_MAX_ASPECT_RATIO = 100  # many processors scale the shorter side to a fixed size
_TRIAL_SIZE = (64, 64)


class PictureReader:
    """Turns a rendered conversation and its pictures into tokens and `PictureInputs`."""

    def __init__(self, processor: ProcessorMixin, settings: Settings) -> None:
        self.chat_template = processor.chat_template
        self._processor = processor
        self._max_pixels = settings.max_input_pixels
        self._max_pictures = settings.section(TextSettings).max_chat_pictures
        self._lock = threading.Lock()  # the processor keeps state, and a large picture takes much memory

    @cached_property
    def control_tokens(self) -> ControlTokens:
        return ControlTokens(self._processor.tokenizer)

    @cached_property
    def bytes_per_picture(self) -> int:
        """The size of what the processor makes of a photo."""
        return self._sample(_USUAL_SIZE)[1].nbytes

    def adds_special_tokens(self, text: str) -> bool:
        """The templates of some vision models leave the first token to the tokenizer."""
        start = self._processor.tokenizer.bos_token
        return not (start and text.startswith(start))

    def read(self, text: str, given: list[object]) -> tuple[list[int], PictureInputs]:
        """`text` has a placeholder for each picture, which the processor expands."""
        if len(given) > self._max_pictures:
            raise InvalidRequestError(
                f"messages: they have {len(given)} pictures, and max_chat_pictures is {self._max_pictures}"
            )
        sources = [_source_of(picture) for picture in given]
        with refusing_bad_picture("picture"):
            headers = [open_picture_header(each) if isinstance(each, bytes) else each for each in sources]
            pixels = sum(header.width * header.height for header in headers)
            if pixels > self._max_pixels:
                raise InvalidRequestError(
                    f"messages: their pictures have {pixels} pixels, and max_input_pixels is {self._max_pixels}"
                )
            for width, height in (header.size for header in headers):
                if max(width, height) > _MAX_ASPECT_RATIO * min(width, height):
                    raise InvalidRequestError(
                        f"messages: a picture is {width}x{height}, and one side may be at most "
                        f"{_MAX_ASPECT_RATIO} times the other"
                    )
            pictures = [self._decode(source) for source in sources]
        with self._lock:
            return self._process(text, pictures)

    def trial_prompt(self) -> tuple[list[int], PictureInputs]:
        """A prompt with one small picture. This switches tiling off for good, as a tile takes a CPU seconds."""
        for name in _TILING_SWITCHES:
            if getattr(self._processor.image_processor, name, False):
                setattr(self._processor.image_processor, name, False)
        return self._sample(_TRIAL_SIZE)

    def _decode(self, source: bytes | Image.Image) -> Image.Image:
        """Files are decoded side by side. A PIL picture may be shared by several requests, and loads at first use."""
        with nullcontext() if isinstance(source, bytes) else self._lock:
            return decode_picture(source, "RGB")

    def _sample(self, size: tuple[int, int]) -> tuple[list[int], PictureInputs]:
        message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is it?"}]}
        text = self._processor.apply_chat_template([message], add_generation_prompt=True, tokenize=False)
        return self._process(text, [Image.radial_gradient("L").resize(size).convert("RGB")])

    def _process(self, text: str, pictures: list[Image.Image]) -> tuple[list[int], PictureInputs]:
        options = {"add_special_tokens": self.adds_special_tokens(text), "return_tensors": "pt"}
        processor = copy.copy(self._processor)
        processor.tokenizer = self.control_tokens.tokenizer_for(text)
        arguments = dict(processor(text=[text], images=[pictures], **options))
        tokens = arguments.pop("input_ids")[0].tolist()
        arguments.pop("attention_mask", None)

        key = hashlib.sha256()
        for picture in pictures:
            key.update(f"{picture.size}".encode())
            key.update(picture.tobytes())
        placeholder = getattr(self._processor, "image_token_id", None)
        end = len(tokens) - tokens[::-1].index(placeholder) if placeholder in tokens else len(tokens)
        return tokens, PictureInputs(arguments, key.digest(), end)


def has_vision_class(config: PreTrainedConfig) -> bool:
    """Whether it is a language model that has a part for pictures."""
    is_mapped = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return is_mapped and "vision_config" in config.sub_configs and not config.is_encoder_decoder


def language_model_class(config: PreTrainedConfig, reads_pictures: bool) -> type[PreTrainedModel]:
    """The auto class that loads a language model. For text alone, one without the part for pictures will do."""
    has_causal_class = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if has_vision_class(config) and (reads_pictures or not has_causal_class):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def load_picture_reader(model: str, settings: Settings) -> tuple[PictureReader | None, str]:
    """Return the model's reader, or else None and the reason why the model reads text only."""
    if not has_vision_class(load_config(model, settings)):
        return None, "it has no part for pictures"
    if settings.section(TextSettings).language_model_only:
        return None, "language_model_only is set"
    if settings.pipeline_parallel_size > 1:
        return None, "it is split into pipeline stages"
    if settings.affecting_numbers().get("bit_exact"):
        return None, "bit_exact does not cover a model's processor of pictures"
    present = files_in(model, "")
    if not any(name in present for name in _PROCESSOR_FILES):
        return None, f"it has no {_PROCESSOR_FILES[0]}"

    fetch_tokenizer(model, "")
    folder = fetch_model_files(model, [name for name in (*_PROCESSOR_FILES, *_FURTHER_FILES) if name in present])
    try:
        processor = transformers.AutoProcessor.from_pretrained(
            folder, mistral_format=False, trust_remote_code=settings.trust_remote_code
        )
    except ImportError as error:
        return None, f"its processor needs a package, which the extra [vision] may have ({describe(error):.200})"
    processor.chat_template = getattr(processor, "chat_template", None) or processor.tokenizer.chat_template
    if not processor.chat_template:
        return None, "it has no chat template"
    processor.tokenizer.chat_template = processor.chat_template
    return PictureReader(processor, settings), ""


def _source_of(picture: object) -> bytes | Image.Image:
    """A text is never a path or an address, since a client may have sent it."""
    if isinstance(picture, bytes | Image.Image):
        return picture
    if isinstance(picture, PurePath):
        return read_file("messages", picture)
    if isinstance(picture, str) and picture.startswith("data:"):
        return read_data_url("messages", picture)
    raise InvalidRequestError(
        "messages: give a picture as a base64 data URL or, in Python, as bytes, a PIL image or a pathlib.Path; "
        "no address is fetched"
    )
