"""Chooses the parts of an engine from the plugins and the settings, and builds its preparer and its executor."""

import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import replace

from omni_core.errors import OmniError, SetupError, UnsupportedDtypeError, describe
from omni_core.executor import Executor, ReplicaObserver
from omni_core.kind import RequestKind
from omni_core.model_files.hub import known_commit
from omni_core.model_files.integrity import find_damage, find_damaged_weights
from omni_core.platform import Platform
from omni_core.probe import Probe
from omni_core.ranks.group import current_ranks
from omni_core.request import Request
from omni_core.result import TransformInfo
from omni_core.runner import Checkpoint, Preparer, PreparerSpec, RunnerFamily, RunnerSpec
from omni_core.scheduler import Limits, SchedulerInterface
from omni_core.settings import Settings
from omni_core.startup.announcements import announce_loading, announce_ready
from omni_core.startup.family_settings import refuse_for_model, unusable_settings
from omni_core.startup.named_model import model_to_load
from omni_core.startup.registry import Registry
from omni_core.startup.settings_sources import load_settings
from omni_core.transform import ModelTransform


class ModelLoader:
    """Building one makes every choice and every cheap check. `load` then does the slow work."""

    def __init__(
        self,
        model: str,
        plugins: Iterable[object],
        probes: Iterable[Probe],
        transforms: Iterable[ModelTransform],
        given: Mapping[str, object],
    ) -> None:
        self._began = time.monotonic()
        self._given = given
        self._registry = registry = Registry(plugins)
        settings = load_settings(registry.sections(), given)
        self.scheduler_type: type[SchedulerInterface] = registry.find("scheduler", settings.scheduler)
        self._executor_type: type[Executor] = registry.find("executor", settings.distributed_executor_backend)
        platform, device_index = registry.choose_platform(settings.platform, self._executor_type.is_local)

        model, settings = model_to_load(model, settings)
        family = registry.family_for(model, settings)
        self._checkpoint = _inspect_checkpoint(family, model, settings)
        self._is_dtype_auto = settings.dtype == "auto"
        settings = _settle(settings, self._checkpoint, platform, known_commit(model))

        registry.collect("check_settings", required=True, settings=settings)
        plugin_probes = [probe for _, probe in registry.collect("probes", required=True, settings=settings)]
        plugin_transforms = [item for _, item in registry.collect("transforms", required=True, settings=settings)]
        transforms = (*transforms, *plugin_transforms)
        if any(transform.defines_arithmetic for transform in transforms):
            settings = settings.model_copy(update={"tuned": False})
        self.spec = RunnerSpec(
            model,
            settings,
            platform,
            device_index,
            extra_files=tuple(family.extra_files(settings)),
            family=family,
            probes=(*probes, *plugin_probes),
            transforms=transforms,
        )
        self._refuse_unusable_settings()
        self._refuse_unusable_ranks()
        self.transform_info = tuple(
            TransformInfo(transform.name, transform.describe(), transform.lossy) for transform in self.spec.transforms
        )
        if self.transform_info and not self.spec.family.applies_transforms:
            names = ", ".join(info.name for info in self.transform_info)
            raise SetupError(f"the {self.spec.family.name} runner does not apply transforms, so it cannot use: {names}")

    def check(self) -> type[Request]:
        """Raise the `SetupError` that `load` would raise before it loads any weights. Return the type of request."""
        spec = self.spec
        preparer_spec = PreparerSpec(spec.model, spec.settings, spec.platform, lambda request: None, Future(), {})
        request_type = self._make_preparer(preparer_spec).request_type
        self._refuse_unusable_settings(request_type)
        if damage := find_damaged_weights(spec.model, spec.settings.variant):
            raise SetupError(f"cannot load {spec.model}: {damage}")
        return request_type

    def load(self, policy: Callable[[Request], None], observer: ReplicaObserver) -> tuple[Preparer, Executor]:
        """Build the preparer and start the workers. If that fails because the model's files are not whole, say so."""
        spec = self.spec
        cache_tokens: Future[int | None] = Future()
        try:
            # The preparer comes first, as it finds most faults of a model without loading any weights.
            defaults = {name: value for each in spec.transforms for name, value in each.request_defaults().items()}
            preparer_spec = PreparerSpec(spec.model, spec.settings, spec.platform, policy, cache_tokens, defaults)
            preparer = self._make_preparer(preparer_spec)
            self._refuse_unusable_settings(preparer.request_type)
            announce_loading(spec, self._checkpoint, self._executor_type.is_local)
            executor = self._executor_type(spec, observer)
        except UnsupportedDtypeError:  # only a worker can ask its device
            if not self._is_dtype_auto or spec.settings.dtype == "float32":
                raise
            self.spec = replace(spec, settings=spec.settings.model_copy(update={"dtype": "float32"}))
            return self.load(policy, observer)
        except SetupError as error:
            damage = find_damage(spec.model)
            if damage is None:
                raise
            raise SetupError(f"cannot load {spec.model}: {damage}") from error
        cache_tokens.set_result(executor.cache_tokens)
        return preparer, executor

    def _refuse_unusable_settings(self, request_type: type[Request] | None = None) -> None:
        spec = self.spec
        unusable = unusable_settings(self._registry, spec.family, spec.settings, request_type)
        refuse_for_model(unusable, spec.model, spec.family, self._given)

    def _refuse_unusable_ranks(self) -> None:
        if self.spec.layout.ranks == 1:
            return
        name = "tensor_parallel_size" if self.spec.settings.tensor_parallel_size > 1 else "sequence_parallel_size"
        if not self.spec.family.splits_across_ranks:
            raise SetupError(f"the {self.spec.family.name} runner cannot use {name}; use data_parallel_size")
        if not self._executor_type.starts_ranks and current_ranks().count != self.spec.layout.ranks:
            raise SetupError(f"{name} needs distributed_executor_backend 'process' or 'ray'")

    def _make_preparer(self, spec: PreparerSpec) -> Preparer:
        try:
            return self.spec.family.make_preparer(spec)
        except OmniError:
            raise
        except Exception as error:
            raise SetupError(f"cannot load {spec.model}: {describe(error)}") from error

    def kind_of(self, request_type: type[Request]) -> RequestKind:
        """The kind that is registered for a request type or for its nearest base class, or else a plain one."""
        kinds = {kind.request_type: kind for kind in self._registry.named("kind").values()}
        for base in request_type.__mro__:
            if base in kinds:
                return kinds[base]
        return _UnregisteredKind(request_type)

    def limits_of(self, preparer: Preparer, executor: Executor) -> Limits:
        """The scheduler's limits. The settings come before the preparer's defaults."""
        settings = self.spec.settings
        return Limits(
            max_num_seqs=settings.max_num_seqs or preparer.max_num_seqs,
            max_waiting_queue_length=settings.max_waiting_queue_length,
            replicas=executor.replicas,
            depth=executor.depth,
            max_num_batched_tokens=settings.max_num_batched_tokens or preparer.max_num_batched_tokens,
            cache_tokens=executor.cache_tokens,
        )

    def report_ready(self, preparer: Preparer, limits: Limits) -> None:
        """Log what the engine can hold, and any plugin that it runs without."""
        announce_ready(preparer, limits, time.monotonic() - self._began)
        self._registry.warn_of_problems()


def _inspect_checkpoint(family: RunnerFamily, model: str, settings: Settings) -> Checkpoint:
    try:
        checkpoint = family.inspect_checkpoint(model, settings)
    except Exception as error:
        damage = find_damage(model)
        if isinstance(error, OmniError) and damage is None:
            raise
        raise SetupError(f"cannot load {model}: {damage or describe(error)}") from error
    if checkpoint is not None:
        return checkpoint
    for name in ("variant", "revision"):
        if getattr(settings, name):
            raise SetupError(f"the {family.name} runner cannot choose a {name}; leave {name} unset")
    return Checkpoint()


def _settle(settings: Settings, checkpoint: Checkpoint, platform: Platform, commit: str | None) -> Settings:
    """The settings with the variant and the commit that will be loaded, and with a real dtype in place of "auto"."""
    changes: dict[str, object] = {"variant": checkpoint.variant, "revision": commit}
    if settings.dtype == "auto":
        changes["dtype"] = "float32"
        is_bit_exact = settings.affecting_numbers().get("bit_exact")  # its arithmetic is defined in float32
        if checkpoint.dtype and not platform.is_host and not is_bit_exact:
            changes["dtype"] = checkpoint.dtype
    return settings.model_copy(update=changes)


class _UnregisteredKind(RequestKind):
    """The kind of a request type that no plugin describes. It has no routes, and its outputs compare as usual."""

    def __init__(self, request_type: type[Request]) -> None:
        self.name = request_type.__name__
        self.request_type = request_type
