"""Stock transformers as the oracle, and probes that let tests into a text model."""

import json
from collections import Counter

import torch
import transformers

from omni_core import Probe

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_TINY_END_TOKEN = 2


def user(text):
    return [{"role": "user", "content": text}]


class Stock:
    """A language model as transformers itself loads and runs it."""

    def __init__(self, model, **load_options):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, **load_options)

    def prompt(self, text):
        """The tokens of a user's message or, if the model has no chat template, of the bare text."""
        if self.tokenizer.chat_template:
            return self.tokenizer.apply_chat_template(user(text), add_generation_prompt=True)["input_ids"]
        return self.tokenizer.encode(text)

    def tokens(self, text, max_tokens, seed=None, **options):
        """The reply of `generate`, which is greedy unless there is a seed."""
        ids = torch.tensor([self.prompt(text)])
        if seed is not None:
            torch.manual_seed(seed)
            options = {"top_k": 0, **options}
        made = self.model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_tokens, do_sample=seed is not None, **options
        )
        return made[0, ids.shape[1] :].tolist()


class Tally(Probe):
    """Notes the shape of the tokens of each pass. `edit` gets the model before any request does."""

    def __init__(self, edit=None):
        self.shapes = []
        self.edit = edit

    def attach(self, modules):
        self.model = modules["model"]
        self.model.register_forward_pre_hook(self._note, with_kwargs=True)
        if self.edit:
            self.edit(self.model)

    def _note(self, module, args, kwargs):
        ids = args[0] if args else kwargs["input_ids"]
        self.shapes.append(tuple(ids.shape))

    @property
    def tokens(self):
        return sum(rows * width for rows, width in self.shapes)


class Script(Probe):
    """Makes the model say these tokens, and then end."""

    def __init__(self, tokens=()):
        self.tokens = list(tokens)
        self._steps = Counter()

    def on_step_output(self, ticket, logits):
        step = self._steps[ticket]
        self._steps[ticket] += 1
        token = self.tokens[step] if step < len(self.tokens) else _TINY_END_TOKEN
        return (torch.arange(len(logits)) == token).to(logits) * 100


def edit_json(path, **changes):
    """Sets keys of a JSON file, which need not exist yet."""
    stored = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(stored | changes))


def sentencepiece_tokenizer():
    """Llama 2's kind: a mark for the space before a word, and a token for each byte that no piece covers."""
    words = ["▁one", "▁two", "two", "▁", "a"]
    pieces = ["<unk>", "<s>", "</s>", "<|turn|>", *(f"<0x{byte:02X}>" for byte in range(256)), *words]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = transformers.LlamaTokenizer(vocab=vocabulary, merges=[], extra_special_tokens=["<|turn|>"])
    tokenizer.chat_template = "{{ bos_token }}{% for message in messages %}{{ message.content }}{% endfor %}"
    return tokenizer
