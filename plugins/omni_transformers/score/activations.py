"""The functions that turn a classifier's logits into scores."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from omni_core import SetupError
from omni_transformers.model.files import read_json

Activation = Callable[[Tensor], Tensor]
_BY_CLASS_NAME: dict[str, Activation] = {"Identity": torch.clone, "Sigmoid": torch.sigmoid, "Tanh": torch.tanh}


def label_activation(config: PreTrainedConfig) -> Activation:
    """The one that transformers' text classification pipeline applies."""
    if config.problem_type == "regression":
        return torch.clone
    if config.problem_type == "multi_label_classification" or config.num_labels == 1:
        return torch.sigmoid
    return partial(torch.softmax, dim=-1)


def relevance_activation(model: str, config: PreTrainedConfig) -> Activation:
    """The one that sentence-transformers' `CrossEncoder` applies. Its versions have named it in three places."""
    path = (
        read_json(model, "config_sentence_transformers.json").get("activation_fn")
        or getattr(config, "sentence_transformers", {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
        or "Sigmoid"
    )
    name = path.rpartition(".")[2]
    if name not in _BY_CLASS_NAME:
        raise SetupError(f"{model} has the activation {path!r}, which is not one of: {', '.join(_BY_CLASS_NAME)}")
    return _BY_CLASS_NAME[name]
