"""A runner computes one family of models, in a worker. Its preparer validates requests, beside the engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic

from typing_extensions import TypeVar

from omni_core.errors import InvalidRequestError, OmniError
from omni_core.kernels.exact import ExactKernels
from omni_core.platform import Platform
from omni_core.probe import Probe
from omni_core.request import Request
from omni_core.result import Logprob, Output
from omni_core.scheduler import Cost, Limits
from omni_core.settings import Settings, SettingsSection
from omni_core.transform import ModelSpec, ModelTransform

RequestT = TypeVar("RequestT", bound=Request, default=Any)
PayloadT = TypeVar("PayloadT", default=Any)


@dataclass(frozen=True)
class Prepared(Generic[RequestT, PayloadT]):
    """A request that the preparer has accepted. It is pickled to reach a worker."""

    request: RequestT  # with its defaults filled in
    cost: Cost  # of one output
    payload: PayloadT = None  # type: ignore[assignment]  # whatever else the runner needs, such as token ids


@dataclass  # not frozen, which would triple the cost of making one for each token
class Work(Generic[RequestT, PayloadT]):
    """One step of one job."""

    ticket: int  # the job's number
    position: int  # where the step begins
    start: Prepared[RequestT, PayloadT] | None = None  # only at position 0; its request has n=1 and this output's seed
    span: int = 1  # how many tokens the step may take
    carry: object = None  # from the job's last outcome


@dataclass(frozen=True)
class Batch(Generic[RequestT, PayloadT]):
    """The steps that a runner takes together."""

    work: tuple[Work[RequestT, PayloadT], ...]


@dataclass(frozen=True)
class StageOutput(Batch[RequestT, PayloadT]):
    """A batch on its way from one pipeline stage to the next."""

    activations: Any  # what the next stage needs; it is pickled


@dataclass  # not frozen, as `Work` is not
class Outcome:
    """What a step did for one job. If it has an `output` or an `error`, the job has ended."""

    ticket: int
    position: int  # where the job's next step begins
    progress: tuple[int, int] | None = None  # steps done, and steps in all
    output: Output | None = None
    error: OmniError | None = None
    text: str = ""  # what this step adds to a stream
    logprobs: tuple[Logprob, ...] = ()
    carry: object = None  # what every stage needs for the next step, such as the sampled token
    data: dict[str, Any] | None = None  # what this step adds to a stream, for a plugin's kind of request
    # How many jobs may run on this replica for as long as this one does, itself included.
    max_concurrency: int | None = None
    # Release the job, and start it from its seed once `max_concurrency` allows. It comes back with this `carry`.
    requeue: bool = False
    # For a job whose `Cost.grows`: its share of the KV cache, once it has read all the tokens that it has so far.
    cache_tokens: int | None = None
    shared_tokens: int = 0  # if this step has read input: how many of the input's first tokens other jobs can now skip


@dataclass(frozen=True)
class Tokens:
    """An input as a text model reads it."""

    ids: list[int]
    pieces: list[str]  # each token's entry in the vocabulary
    max_model_len: int


@dataclass(frozen=True)
class PreparerSpec:
    """All that a preparer can know about its engine."""

    model: str
    settings: Settings
    platform: Platform
    # Raises if a request is over a limit of whoever runs the engine, such as a server's largest picture. The engine
    # calls it on every prepared request. A preparer may call it earlier, to refuse a request before costly work.
    check_limits: Callable[[Request], None]
    # The size of the runner's KV cache. It is known once the workers have loaded, which is before the first request.
    cache_tokens: Future[int | None]
    request_defaults: Mapping[str, object] = field(default_factory=dict)  # those of the transforms


class Preparer(ABC, Generic[RequestT, PayloadT]):
    """Validates requests, fills in their defaults and states their cost. It holds no weights."""

    request_type: type[RequestT]
    # The batch limits to use, unless the settings of the same names are given.
    max_num_seqs = 8
    max_num_batched_tokens: int | None = None
    thread_safe = False  # if True, several threads may be in `prepare` at once, so a large input delays no other

    def from_text(self, text: str) -> dict[str, Any]:
        """The request fields that a bare string stands for."""
        return {"prompt": text}

    def memory_needed(self, request: RequestT) -> int:
        """The host bytes that `prepare` will add to the request and keep, such as for decoded pictures.

        The engine asks before it calls `prepare`, to keep the queue within `max_waiting_queue_bytes`. So it must be
        cheap, and an estimate will do.
        """
        return 0

    def look_ahead(self, inputs: Iterator[Mapping[str, object]]) -> int:
        """Do for a call's next inputs whatever is quicker in a batch, such as tokenizing. Return how many it has taken.

        Their fields have not been validated. This thread is likely to `prepare` them next, and then calls this again,
        unless it took none.
        """
        return 0

    def tokenize(self, request: RequestT, add_special_tokens: bool) -> Tokens:
        """The tokens of a request's input, for a model that reads text. There may be more than the model reads."""
        raise InvalidRequestError("this model's input cannot be tokenized")

    def detokenize(self, ids: list[int]) -> str:
        """The text that some tokens spell, with any special tokens."""
        raise InvalidRequestError("this model has no tokens to turn into text")

    def describe_tokenizer(self) -> dict[str, object]:
        """The tokenizer's class, special tokens and chat template, under the names of `tokenizer_config.json`."""
        raise InvalidRequestError("this model has no tokenizer to describe")

    def describe_capacity(self, limits: Limits) -> str:
        """How many requests one replica can run at once, in a few words for the log."""
        return f"up to {limits.max_num_seqs * limits.depth} outputs run at once"

    @abstractmethod
    def prepare(self, request: RequestT) -> Prepared[RequestT, PayloadT]:
        """Accept a request, whose seed is set already, or raise an `InvalidRequestError` that says what to change."""


class Runner(ABC, Generic[RequestT, PayloadT]):
    """Holds a model, or one stage of it, and advances batches of jobs.

    The worker builds and calls it with gradients off, inside the contexts of the platform, probes and transforms.
    """

    cache_tokens: int | None = None  # the size of its KV cache; the running jobs' `Cost.cache_tokens` stay within it
    synchronizes = False  # whether each step ends by waiting for the device, so that the worker need not wait again

    @abstractmethod
    def step(self, batch: Batch[RequestT, PayloadT]) -> list[Outcome] | StageOutput[RequestT, PayloadT]:
        """Advance each job by one step. Return an outcome for each, or the activations for the next stage.

        If this or a later stage raises, the jobs come again at the same position, in smaller batches. Their noise and
        caches must then be as they were at that position.
        """

    @abstractmethod
    def release(self, ticket: int) -> None:
        """Free all that is held for a job. The ticket may be one that the runner has never seen."""

    def suspend(self, ticket: int) -> None:
        """Free a job's part of the KV cache, and keep all else. Only a job whose `Cost.grows` is suspended.

        It comes back at position 0, with its last `carry`, to read its input and its output so far again.
        """
        raise NotImplementedError(f"{type(self).__name__} states costs that grow, so it must define suspend")


@dataclass(frozen=True, kw_only=True)
class RunnerSpec(ModelSpec):
    """All that a worker needs to build its runner. It is pickled to reach the worker."""

    family: "RunnerFamily"
    probes: tuple[Probe, ...] = ()
    # The cache size that a restarted worker must have, because requests were admitted for it.
    cache_tokens: int | None = None
    transforms: tuple[ModelTransform, ...] = ()
    fast_paths: dict[str, str] = field(default_factory=dict, init=False)  # the worker's, for `Output.fast_paths`

    @property
    def is_bit_exact(self) -> bool:
        """Whether no bit of an output may depend on how it was batched, padded or resumed."""
        return any(transform.defines_arithmetic for transform in self.transforms)

    @property
    def exact_kernels(self) -> ExactKernels | None:
        """The platform's kernels for `bit_exact`, if they are in use."""
        return next((transform.exact_kernels for transform in self.transforms if transform.exact_kernels), None)


@dataclass(frozen=True)
class Checkpoint:
    """What a family knows about a model's weights before it loads them. None stands for unknown."""

    variant: str | None = None  # the one that will be loaded, or None for the plain files
    dtype: str | None = None  # in which most of the weights are stored
    num_parameters: int | None = None


class RunnerFamily(ABC):
    """Makes the preparer and the runners for the models that it serves. `omni_runners` supplies these.

    Keep its module light, and import the model library inside the methods.
    """

    name: str
    priority = 0  # of the families that serve a model, the highest gets it
    applies_transforms = False  # whether its runners apply `RunnerSpec.transforms`; if not, transforms are refused
    splits_across_ranks = False  # whether its runners obey `RunnerSpec.rank`; if not, several ranks are refused
    config_files: tuple[str, ...] = ()  # a model's JSON files that shape its outputs but are no module's `config`
    request_types: tuple[type[Request], ...] = ()  # those that its models may take, for `uses_setting`

    @abstractmethod
    def serves(self, model: str) -> bool:
        """Whether this family can run the model, which is a folder or a name."""

    def is_chosen_by(self, settings: Settings) -> bool:
        """Whether a setting asks for this family. It then gets the model, whatever `serves` and the priorities say."""
        return False

    def uses_setting(self, section: type[SettingsSection], name: str) -> bool:
        """Whether its models can use a setting. One that they cannot use is refused before anything is loaded."""
        return not self.request_types or any(section.applies_to(name, each) for each in self.request_types)

    def inspect_checkpoint(self, model: str, settings: Settings) -> Checkpoint | None:
        """Choose the variant of a model's weights, and describe them, without loading or downloading them.

        The engine resolves `dtype="auto"` and `variant` from the answer, before it builds a preparer or a runner.
        A family that returns None cannot be given a `variant` or a `revision`.
        """
        return None

    @abstractmethod
    def make_preparer(self, spec: PreparerSpec) -> Preparer:
        """Build the preparer. This is called beside the engine, before any weights are loaded."""

    @abstractmethod
    def runner(self, spec: RunnerSpec) -> Runner:
        """Load the model and build its runner. This is called in each worker."""

    def extra_files(self, settings: Settings) -> list[Path]:
        """The local files or folders, other than the model's own, that a worker loads, such as LoRA adapters.

        A lost worker is not started again if they have changed.
        """
        sources = (settings.lora_modules or {}).values()
        return [Path(source) for source in sources if Path(source).exists()]  # the others are hub names
