"""Turns the conversation or the prompt of a chat request into tokens."""

import logging
import re
from functools import partial
from typing import NamedTuple

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from omni_core import ChatRequest, ContextLengthError, InvalidRequestError, Settings
from omni_core.sdk import character_limit, is_far_too_long, too_many_characters
from omni_transformers.limits import BYTES_PER_LISTED_TOKEN
from omni_transformers.prompt.messages import Message, pictures_of, text_of
from omni_transformers.prompt.template import ChatTemplate, Conversation
from omni_transformers.structured.constraints import GrammarCompiler
from omni_transformers.structured.reply_format import ReplyFormat, ReplyFormats, offered_tools
from omni_transformers.vision.inputs import PictureInputs
from omni_transformers.vision.reader import has_vision_class, load_picture_reader

_log = logging.getLogger("omni_transformers")
_SURROGATE = re.compile("[\ud800-\udfff]")
_MAX_MESSAGES = 16384
_MANY_MESSAGES = 256  # from here on, counting tokens is cheap next to a template that scans all messages for each one


class EncodedPrompt(NamedTuple):
    """The tokens of a request, with the format that its reply must have."""

    tokens: list[int]
    reply_format: ReplyFormat
    pictures: PictureInputs | None = None


class PromptEncoder:
    """Tokenizes the prompts of one model. Several threads may use it at once."""

    def __init__(
        self,
        model: str,
        settings: Settings,
        config: PreTrainedConfig,
        tokenizer: PreTrainedTokenizerBase,
        grammars: GrammarCompiler,
        context_length: int,
    ) -> None:
        self._tokenizer = tokenizer
        self._context_length = context_length
        self._pictures, self._why_no_pictures = load_picture_reader(model, settings)
        self._bytes_per_picture = 0
        if self._pictures:
            tokenizer.chat_template = self._pictures.chat_template
            self._bytes_per_picture = self._pictures.bytes_per_picture
        elif has_vision_class(config):
            _log.warning("%s reads text only, as %s", model, self._why_no_pictures)
        self._template = ChatTemplate(tokenizer, self._pictures.control_tokens.spellings if self._pictures else ())
        self._formats = ReplyFormats(tokenizer, self._template, grammars)

    def memory_needed(self, request: ChatRequest) -> int:
        """Estimate the size of the tokens, at one for each character, and of the pictures. Nothing is validated yet."""
        num_characters = len(request.prompt) if isinstance(request.prompt, str) else 0
        num_pictures = 0
        for message in (request.messages or [])[:_MAX_MESSAGES]:
            content = message.get("content")
            for part in content if isinstance(content, list) else [{"text": content}]:
                text = part.get("text") if isinstance(part, dict) else None
                if isinstance(text, str):
                    num_characters += len(text)
                elif content is not None:
                    num_pictures += 1
        token_bytes = BYTES_PER_LISTED_TOKEN * min(num_characters, self._context_length)
        return token_bytes + num_pictures * self._bytes_per_picture

    def encode(self, request: ChatRequest, limit: int, add_special_tokens: bool = True) -> EncodedPrompt:
        """Tokenize a request. One that has far more than `limit` tokens is refused without being tokenized whole."""
        if bool(request.messages) == bool(request.prompt):
            raise InvalidRequestError("give either messages or a prompt")
        if request.messages:
            return self._encode_conversation(request, request.messages, limit)
        if request.chat_template_kwargs:
            raise InvalidRequestError("chat_template_kwargs would be ignored, as a prompt takes no template")
        reply_format = self._formats.for_prompt(request)
        if isinstance(request.prompt, list):
            return EncodedPrompt(request.prompt, reply_format)
        tokens = self._ids_of(self._tokenizer, request.prompt or "", add_special_tokens, limit)
        return EncodedPrompt(tokens, reply_format)

    def _encode_conversation(self, request: ChatRequest, messages: list[Message], limit: int) -> EncodedPrompt:
        if not self._tokenizer.chat_template:
            raise InvalidRequestError("this model has no chat template; give a prompt in place of messages")
        max_messages = min(_MAX_MESSAGES, limit)
        if len(messages) > max_messages:
            raise InvalidRequestError(
                f"the conversation has {len(messages)} messages, and the limit for a model that reads "
                f"{self._context_length} tokens is {max_messages}; shorten it"
            )

        messages = self._template.normalize(messages)
        self._check_reads_pictures(messages)
        self._check_texts_fit(messages, limit)
        options = self._template.options_for(request)
        as_text = self._formats.has_tools_as_text(request, any("tool_calls" in message for message in messages))
        conversation = Conversation(messages, options, offered_tools(request), as_text)
        text, rendered_messages = self._template.render(conversation)
        if _SURROGATE.search(text):
            raise InvalidRequestError("a tool, a call's arguments or chat_template_kwargs is not valid Unicode")
        tokenizer = self._template.control_tokens.tokenizer_for(text[: character_limit(limit)])  # more is refused
        # Most templates write the special tokens themselves.
        tokens = self._ids_of(tokenizer, text, bool(self._pictures and self._pictures.adds_special_tokens(text)), limit)
        if len(tokens) >= limit:  # it will be refused
            return EncodedPrompt(tokens, ReplyFormat())

        reply_format = self._formats.for_conversation(request, text, options, text_of(messages[-1]))
        given_pictures = [picture for message in rendered_messages for picture in pictures_of(message)]
        if self._pictures and given_pictures:
            tokens, pictures = self._pictures.read(text, given_pictures)
            return EncodedPrompt(tokens, reply_format, pictures)
        return EncodedPrompt(tokens, reply_format)

    def _check_reads_pictures(self, messages: list[Message]) -> None:
        for index, message in enumerate(messages):
            if pictures_of(message) and not self._pictures:
                raise InvalidRequestError(
                    f"messages.{index} has a part that is not text, and this model reads text only, "
                    f"as {self._why_no_pictures}"
                )

    def _check_texts_fit(self, messages: list[Message], limit: int) -> None:
        """Refuse a large conversation before the template runs, if its texts alone are too long."""
        num_characters = sum(len(text_of(message)) for message in messages)
        has_too_many_characters = num_characters > character_limit(limit)
        if len(messages) < _MANY_MESSAGES and not has_too_many_characters:
            return
        # Templates drop the reasoning from earlier replies, so only the other texts are sure to count.
        texts = [text_of(message).strip() for message in messages if message["role"] != "assistant"]
        num_text_tokens = len(self._ids_of(self._tokenizer, "".join(texts), False, limit))
        if num_text_tokens + len(messages) > limit:  # each message adds at least one token
            raise self._far_too_long()
        if has_too_many_characters:
            raise too_many_characters(num_characters, limit)

    def _ids_of(self, tokenizer: PreTrainedTokenizerBase, text: str, add_special_tokens: bool, limit: int) -> list[int]:
        """Tokenize a text, unless its start already shows that it is far too long."""
        encode = partial(tokenizer.encode, verbose=False, add_special_tokens=add_special_tokens)
        if is_far_too_long(text, limit, encode):
            raise self._far_too_long()
        return encode(text)

    def _far_too_long(self) -> ContextLengthError:
        message = f"the prompt has far more tokens than the model reads, {self._context_length}; shorten it"
        return ContextLengthError.of(message, self._context_length)
