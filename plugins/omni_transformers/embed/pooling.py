"""Makes one vector from a text's token vectors: first pooling, then the folder's small layers. All is in float32."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedConfig

from omni_core import RunnerSpec, SetupError
from omni_core.sdk import fetch_model_files
from omni_transformers.embed.sentence_folder import Part, SentenceFolder
from omni_transformers.embed.token_vectors import TokenVectors


class _PoolingMode(NamedTuple):
    legacy_key: str  # older folders set this key to true, where newer ones name the mode
    pool: Callable[[TokenVectors, np.ndarray], Tensor]  # it is also told how many tokens each text has left out


def _sum_over_root(texts: TokenVectors, num_unpooled: np.ndarray) -> Tensor:
    return texts.reduced("sum") / texts.upload(np.sqrt(texts.lengths).astype(np.float32)[:, None])


# If an older folder has several modes, their vectors are joined in this order.
_POOLING_MODES = {
    "cls": _PoolingMode("pooling_mode_cls_token", lambda texts, _: texts.at(0)),
    "max": _PoolingMode("pooling_mode_max_tokens", lambda texts, _: texts.reduced("max")),
    "mean": _PoolingMode("pooling_mode_mean_tokens", lambda texts, _: texts.reduced("mean")),
    "mean_sqrt_len_tokens": _PoolingMode("pooling_mode_mean_sqrt_len_tokens", _sum_over_root),
    "weightedmean": _PoolingMode("pooling_mode_weightedmean_tokens", lambda texts, left: texts.weighted_mean(left + 1)),
    "lasttoken": _PoolingMode("pooling_mode_lasttoken", lambda texts, _: texts.at(texts.lengths - 1)),
}


class Head(nn.Module):
    """All of an embedding model that comes after its encoder. Call the module on what `pool` returns."""

    def __init__(self, folder: SentenceFolder, spec: RunnerSpec) -> None:
        super().__init__()
        self._modes = _pooling_modes(folder.pooling, spec.model)
        self._truncate_dim = folder.truncate_dim
        self.layers = nn.Sequential()
        for part in folder.after_pooling:
            if part.kind != "Dropout":
                self.layers.append(_load_layer(part, spec))

    def pool(self, texts: TokenVectors, num_unpooled: np.ndarray) -> Tensor:
        """Pool each text's token vectors, without the first `num_unpooled` of them."""
        pooled = texts.without_first(num_unpooled)
        return torch.cat([mode.pool(pooled, num_unpooled) for mode in self._modes], dim=1)

    def forward(self, pooled: Tensor) -> Tensor:
        return self.layers(pooled)[:, : self._truncate_dim]

    def shorten(self, vector: Tensor, dimensions: int) -> Tensor:
        """A vector's first values. If the model scales its vectors to length 1, these are scaled again."""
        if self.layers and isinstance(self.layers[-1], _Normalize):
            return F.normalize(vector[:dimensions], dim=-1)
        return vector[:dimensions]


def vector_size(folder: SentenceFolder, model: str, config: PreTrainedConfig) -> int | None:
    """The number of values in the model's vectors, if its files tell."""
    pooling = folder.pooling.config
    width = pooling.get("embedding_dimension") or pooling.get("word_embedding_dimension")
    width = width or getattr(config.get_text_config(), "hidden_size", 0)
    size = width * len(_pooling_modes(folder.pooling, model))
    for part in folder.after_pooling:
        size = part.config.get("out_features", size)
    return min(size, folder.truncate_dim or size) or None


def _pooling_modes(pooling: Part, model: str) -> list[_PoolingMode]:
    """Return the modes that the Pooling part names, in the newer or the older way. The default is the mean."""
    names = pooling.config.get("pooling_mode")
    if not names:
        names = [name for name, mode in _POOLING_MODES.items() if pooling.config.get(mode.legacy_key)] or ["mean"]
    if isinstance(names, str):
        names = [names]
    for name in names:
        if name not in _POOLING_MODES:
            raise SetupError(f"{model} pools by {name!r}, which is not one of: {', '.join(_POOLING_MODES)}")
    return [_POOLING_MODES[name] for name in names]


class _Normalize(nn.Module):
    """Scales each vector to length 1."""

    def forward(self, vectors: Tensor) -> Tensor:
        return F.normalize(vectors, dim=-1)


class _Dense(nn.Module):
    """A linear layer with an activation, and perhaps a residual connection. It is built without its weights."""

    def __init__(self, part: Part) -> None:
        super().__init__()
        in_features = part.config["in_features"]
        out_features = part.config["out_features"]
        self.linear = nn.Linear(in_features, out_features, bias=part.config.get("bias", True), device="meta")
        self.activation = _activation_of(part)
        self.residual: nn.Module | None
        if not part.config.get("use_residual"):
            self.residual = None
        elif in_features == out_features:
            self.residual = nn.Identity()
        else:
            self.residual = nn.Linear(in_features, out_features, bias=False, device="meta")

    def forward(self, vectors: Tensor) -> Tensor:
        output = self.activation(self.linear(vectors))
        if self.residual is None:
            return output
        return output + self.residual(vectors)


def _activation_of(part: Part) -> nn.Module:
    """Build a Dense part's activation. Only classes of torch.nn are allowed, so that a folder cannot run any code."""
    path = part.config.get("activation_function")
    if not path:
        return nn.Tanh()
    activation_class = getattr(nn, path.rpartition(".")[2], None)
    if activation_class is None or not path.startswith("torch.nn."):
        raise SetupError(f"the activation {path!r} of {part.subfolder} is not one of torch.nn")
    return activation_class()


def _load_layer(part: Part, spec: RunnerSpec) -> nn.Module:
    """Build a Normalize, Dense or LayerNorm part, with its weights."""
    if part.config.get("module_input_name", "sentence_embedding") != "sentence_embedding":
        raise SetupError(f"{part.subfolder} of {spec.model} works on tokens, which the embedding runner cannot honour")
    if part.kind == "Normalize":
        return _Normalize()
    # sentence-transformers stores the weights of a LayerNorm under "norm.".
    weights = {name.removeprefix("norm."): weight.float() for name, weight in _read_weights(part, spec).items()}
    layer = _Dense(part) if part.kind == "Dense" else nn.LayerNorm(len(weights["weight"]))
    layer.load_state_dict(weights, assign=True)
    return layer.requires_grad_(False)


def _read_weights(part: Part, spec: RunnerSpec) -> dict[str, Tensor]:
    weights = part.weights(spec.model, spec.settings, spec.settings.variant)
    [name] = weights.names  # sentence-transformers does not shard these small parts
    path = fetch_model_files(spec.model, [name]) / name
    if weights.is_pickled:
        return torch.load(path, map_location="cpu", weights_only=True)
    return load_file(path)
