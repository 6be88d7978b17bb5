"""From a text's token vectors to its one vector: pooling, then the folder's small layers. All in float32."""

from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

from omni_core import RunnerSpec, SetupError, model_file
from omni_transformers.embed.sentence_folder import Part, SentenceFolder


def _weighted_mean(rows: torch.Tensor, skipped: int) -> torch.Tensor:
    weights = torch.arange(skipped + 1, skipped + len(rows) + 1, device=rows.device, dtype=rows.dtype)
    return weights @ rows / weights.sum()


# By name, with the key that older folders use, in the order in which those are joined.
_MODES: dict[str, tuple[str, Callable[[torch.Tensor, int], torch.Tensor]]] = {
    "cls": ("cls_token", lambda rows, _: rows[0]),
    "max": ("max_tokens", lambda rows, _: rows.amax(0)),
    "mean": ("mean_tokens", lambda rows, _: rows.mean(0)),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda rows, _: rows.sum(0) / len(rows) ** 0.5),
    "weightedmean": ("weightedmean_tokens", _weighted_mean),
    "lasttoken": ("lasttoken", lambda rows, _: rows[-1]),
}


class Head(nn.Module):
    def __init__(self, folder: SentenceFolder, spec: RunnerSpec) -> None:
        super().__init__()
        config = folder.head[0].config
        older = [name for name, (key, _) in _MODES.items() if config.get(f"pooling_mode_{key}")]
        modes = config.get("pooling_mode") or older or "mean"
        self._modes = [modes] if isinstance(modes, str) else modes
        if unknown := set(self._modes) - set(_MODES):
            raise SetupError(f"{spec.model} pools by {unknown.pop()!r}, which is not one of: {', '.join(_MODES)}")
        self.layers = nn.Sequential(*(_layer(part, spec) for part in folder.head[1:] if part.kind != "Dropout"))
        self._size = folder.truncate_dim

    def pool(self, rows: torch.Tensor, skipped: int) -> torch.Tensor:
        return torch.cat([_MODES[mode][1](rows[skipped:].float(), skipped) for mode in self._modes])

    def forward(self, pooled: torch.Tensor) -> torch.Tensor:
        return self.layers(pooled)[:, : self._size]


class _Normalize(nn.Module):
    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        return F.normalize(vectors, dim=-1)


class _Dense(nn.Module):
    def __init__(self, part: Part) -> None:
        super().__init__()
        sizes, name = (part.config["in_features"], part.config["out_features"]), part.config.get("activation_function")
        activation = getattr(nn, name.rpartition(".")[2], None) if name else nn.Tanh
        if activation is None or (name and not name.startswith("torch.nn.")):
            raise SetupError(f"the activation {name!r} of {part.folder} is not one of torch.nn")
        self.linear, self.activation = nn.Linear(*sizes, part.config.get("bias", True), device="meta"), activation()
        self.residual: nn.Module | None = None
        if part.config.get("use_residual"):
            self.residual = nn.Identity() if sizes[0] == sizes[1] else nn.Linear(*sizes, bias=False, device="meta")

    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        result = self.activation(self.linear(vectors))
        return result if self.residual is None else result + self.residual(vectors)


def _layer(part: Part, spec: RunnerSpec) -> nn.Module:
    if part.config.get("module_input_name", "sentence_embedding") != "sentence_embedding":
        raise SetupError(f"{part.folder} of {spec.model} works on tokens, which the embedding runner cannot honour")
    if part.kind == "Normalize":
        return _Normalize()
    if path := model_file(spec.model, Path(part.folder, "model.safetensors").as_posix()):
        weights = load_file(path)
    elif spec.settings.allow_pickle and (path := model_file(spec.model, f"{part.folder}/pytorch_model.bin")):
        weights = torch.load(path, map_location="cpu", weights_only=True)
    else:
        raise SetupError(f"{part.folder} of {spec.model} has no safetensors; set allow_pickle if you trust its pickle")
    layer = _Dense(part) if part.kind == "Dense" else nn.LayerNorm(len(weights["norm.weight"]))
    layer.load_state_dict({name.removeprefix("norm."): value.float() for name, value in weights.items()}, assign=True)
    return layer.requires_grad_(False)
