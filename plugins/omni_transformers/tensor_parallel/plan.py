"""Turns transformers' tensor parallel plan into the share of each weight that one rank holds.

In a block such as attention or an MLP, the first linear layers are cut by their outputs. The last is cut by its inputs,
and the ranks' results are added up. Experts are dealt out whole, and the head is cut by the vocabulary.

Adding up changes the rounding. So where that must stay as on one device, as under `bit_exact` or with quantised
weights, the last layer is cut by its outputs too, and the ranks gather its input and its output.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn
from transformers import LlamaConfig, PreTrainedModel

from omni_core import SetupError
from omni_core.sdk import Cut, share_sizes
from omni_transformers.model.experts import expert_weights

# For a model that has no plan of its own, such as gpt-oss.
_USUAL_STYLES = {**LlamaConfig.base_model_tp_plan, "layers.*.self_attn.sinks": "colwise"}
_FIRST_STYLES = ("colwise", "unit_colwise")
_KEY_AND_VALUE = ("k_proj", "v_proj")
_HEAD_COUNTS = ("num_heads", "num_attention_heads")  # attributes by which some attention modules shape their tensors
_MOST_ADVISED_RANKS = 16


class SplitLayer(NamedTuple):
    """How a linear layer is cut. The first layers of a block hand their parts of its features to the last."""

    cut: Cut
    role: Literal["first", "last", "alone"] = "alone"


@dataclass
class SplitPlan:
    """What one rank does with a model. The keys are names of modules or of weights."""

    rank: int
    layers: dict[str, SplitLayer] = field(default_factory=dict)
    experts: dict[str, Cut] = field(default_factory=dict)
    vectors: dict[str, Cut] = field(default_factory=dict)  # weights with a value for each head, such as sinks
    weights: dict[str, Cut] = field(default_factory=dict)  # all that are cut
    whole_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # of those
    head_counts: dict[str, dict[str, int]] = field(default_factory=dict)  # attributes of attention, for its share


class _UnevenHeadsError(Exception):
    """The ranks cannot have equal numbers of an attention module's heads."""


def plan_split(model: PreTrainedModel, rank: int, num_ranks: int, keeps_rounding: bool) -> SplitPlan:
    """Plan one rank's share of a whole model, which may be on the meta device."""
    try:
        plan = _Planner(model, rank, num_ranks, keeps_rounding).plan
    except _UnevenHeadsError as error:
        sizes = [str(size) for size in range(2, _MOST_ADVISED_RANKS + 1) if _can_split(model, size)]
        advice = f"tensor_parallel_size can be {', '.join(sizes)}" if sizes else None
        raise cannot_split(model, f"its {error} cannot be shared out evenly among {num_ranks}", advice) from None
    if not (plan.layers or plan.experts):
        raise cannot_split(model, "transformers has no tensor parallel plan for its layers")
    _plan_head(model, plan, num_ranks)
    plan.whole_shapes = {name: tuple(model.get_parameter(name).shape) for name in plan.weights}
    return plan


def cannot_split(model: PreTrainedModel, reason: str, advice: str | None = None) -> SetupError:
    advice = advice or "leave tensor_parallel_size at 1, and use pipeline_parallel_size or data_parallel_size"
    return SetupError(f"{type(model).__name__} cannot be split across ranks: {reason}; {advice}")


def _can_split(model: PreTrainedModel, num_ranks: int) -> bool:
    try:
        _Planner(model, 0, num_ranks, False)
    except _UnevenHeadsError:
        return False
    return True


def _plan_head(model: PreTrainedModel, plan: SplitPlan, num_ranks: int) -> None:
    head = model.get_output_embeddings()
    for name, module in model.named_modules():
        if module is head and type(module) is nn.Linear:
            cut = Cut(0, tuple(share_sizes(module.out_features, num_ranks)), plan.rank)
            _add_layer(plan, name, module, SplitLayer(cut))


def _add_layer(plan: SplitPlan, name: str, layer: nn.Module, split: SplitLayer) -> None:
    plan.layers[name] = split
    plan.weights[f"{name}.weight"] = split.cut
    if layer.bias is not None and split.cut.axis == 0:
        plan.weights[f"{name}.bias"] = split.cut


class _Planner:
    """Plans the decoder layers. A block whose entries in transformers' plan are not all understood stays whole."""

    def __init__(self, model: PreTrainedModel, rank: int, num_ranks: int, keeps_rounding: bool) -> None:
        self.plan = SplitPlan(rank)
        self._num_ranks = num_ranks
        self._keeps_rounding = keeps_rounding
        for name, styles in _styles_by_block(model).items():
            self._add_block(name, model.get_submodule(name), styles)
        for name, module in model.named_modules():
            if _can_deal_out(module, num_ranks):
                cut = self.plan.experts[name] = self._even_cut(0, module.num_experts)
                self.plan.weights |= {f"{name}.{each}": cut for each, _ in module.named_parameters()}

    def _even_cut(self, axis: int, total: int) -> Cut:
        return Cut(axis, tuple(share_sizes(total, self._num_ranks)), self.plan.rank)

    def _add_block(self, name: str, block: nn.Module, styles: dict[str, str]) -> None:
        """`styles` has the style of each of the block's own layers and weights that the plan names."""
        layers: dict[str, Any] = {each: getattr(block, each) for each in styles}
        for each, style in styles.items():
            if style in ("colwise_gather_output", "rowwise_split_input") and isinstance(layers[each], nn.Linear):
                _add_layer(self.plan, f"{name}.{each}", layers[each], SplitLayer(self._cut_of(layers[each], style)))

        first = {each: layers[each] for each, style in styles.items() if style in _FIRST_STYLES}
        last = {each: layers[each] for each, style in styles.items() if style == "rowwise"}
        are_linear = all(isinstance(layer, nn.Linear) for layer in last.values())
        if not (first and last and are_linear and all(map(_is_linear_or_vector, first.values()))):
            return
        num_kv_parts = self._split_heads(name, block, next(iter(last.values())))
        for each, layer in first.items():
            if isinstance(layer, Tensor):
                cut = self._even_cut(0, len(layer))
                self.plan.vectors[f"{name}.{each}"] = self.plan.weights[f"{name}.{each}"] = cut
                continue
            num_parts = num_kv_parts if each in _KEY_AND_VALUE else self._num_ranks
            part = self.plan.rank * num_parts // self._num_ranks
            cut = Cut(0, tuple(share_sizes(layer.out_features, num_parts)), part)
            _add_layer(self.plan, f"{name}.{each}", layer, SplitLayer(cut, "first"))
        for each, layer in last.items():
            _add_layer(self.plan, f"{name}.{each}", layer, SplitLayer(self._cut_of(layer, "rowwise"), "last"))

    def _cut_of(self, layer: nn.Linear, style: str) -> Cut:
        if style.startswith("rowwise") and not self._keeps_rounding:
            return self._even_cut(1, layer.in_features)
        return self._even_cut(0, layer.out_features)

    def _split_heads(self, name: str, block: nn.Module, output_layer: nn.Linear) -> int:
        """Give an attention block its share of the heads. Return into how many parts its keys and values are cut.

        Those are fewer than the ranks if it has fewer KV heads. Neighbouring ranks then hold the same one.
        """
        sizes = [getattr(block, each, None) for each in ("v_head_dim", "head_dim", "head_size")]
        head_size = next(filter(None, sizes), None)
        if head_size is None:
            return self._num_ranks
        num_heads = output_layer.in_features // head_size
        num_kv_heads = num_heads // getattr(block, "num_key_value_groups", 1)
        num_parts = min(num_kv_heads, self._num_ranks)
        if num_heads % self._num_ranks or num_kv_heads % num_parts or self._num_ranks % num_parts:
            raise _UnevenHeadsError(f"{num_heads} attention heads and {num_kv_heads} KV heads")
        own_heads, own_kv_heads = num_heads // self._num_ranks, num_kv_heads // num_parts
        counts = dict.fromkeys(_HEAD_COUNTS, own_heads)
        counts |= {"num_key_value_heads": own_kv_heads, "num_key_value_groups": own_heads // own_kv_heads}
        self.plan.head_counts[name] = {each: count for each, count in counts.items() if each in vars(block)}
        return num_parts


def _is_linear_or_vector(member: object) -> bool:
    return isinstance(member, nn.Linear) or (isinstance(member, Tensor) and member.dim() == 1)


def _can_deal_out(module: Any, num_ranks: int) -> bool:
    """Whether it holds enough experts, each at its own index of every weight, and runs transformers' grouped code."""
    if len(expert_weights(module)) != 2 or module.config._experts_implementation not in ("auto", "grouped_mm"):
        return False
    count = getattr(module, "num_experts", 0)
    are_stacked = all(weight.dim() > 1 and len(weight) == count for weight in module.parameters())
    return are_stacked and count >= num_ranks and not any(buffer.dim() for buffer in module.buffers())


def _styles_by_block(model: PreTrainedModel) -> dict[str, dict[str, str]]:
    """The styles that the plan gives to modules and weights, by their parents' names and then by their own."""
    blocks: dict[str, dict[str, str]] = defaultdict(dict)
    for prefix, decoder in _decoders_of(model):
        styles = decoder.config.base_model_tp_plan or {}
        if not any("colwise" in style for style in styles.values()):
            styles = _USUAL_STYLES
        for name, _ in (*decoder.named_modules(), *decoder.named_parameters()):
            style = styles.get(name) or styles.get(re.sub(r"\b\d+\b", "*", name))
            if style:
                parent, _, own_name = f"{prefix}.{name}".rpartition(".")
                blocks[parent][own_name] = style
    return blocks


def _decoders_of(model: PreTrainedModel) -> Iterator[tuple[str, PreTrainedModel]]:
    """The models inside this one to which the plan of its text config applies. A part for pictures stays whole."""
    text_config_class = type(model.config.get_text_config())
    for name, module in model.named_modules():
        if name and isinstance(module, PreTrainedModel) and type(module.config) is text_config_class:
            yield name, module
