from omni_core.admission.cost_reports import report_preparation_cost as report_preparation_cost
from omni_core.errors import describe as describe, list_problems as list_problems, not_finite as not_finite
from omni_core.executors.cores import usable_cores as usable_cores
from omni_core.executors.supervisor import ReplicaHandle as ReplicaHandle, SupervisedExecutor as SupervisedExecutor
from omni_core.executors.worker_loop import run_follower as run_follower, run_worker as run_worker
from omni_core.kernels.choices import (
    compiles_by_default as compiles_by_default,
    is_watched as is_watched,
    wants_graphs as wants_graphs,
    why_no_graphs as why_no_graphs,
)
from omni_core.kernels.elementwise import (
    Broadcast as Broadcast,
    plan_broadcast as plan_broadcast,
    spell_graph as spell_graph,
)
from omni_core.kernels.exact import ExactKernels as ExactKernels
from omni_core.kernels.fast_paths import (
    TrialError as TrialError,
    record_fast_path as record_fast_path,
    trial_failure as trial_failure,
    try_fast_path as try_fast_path,
)
from omni_core.kernels.graph_inputs import GraphInputs as GraphInputs, PageBuffers as PageBuffers
from omni_core.kernels.native_op import (
    LiveOp as LiveOp,
    NativeOp as NativeOp,
    watching_native_ops as watching_native_ops,
)
from omni_core.kernels.quantized_weight import QuantizedFormat as QuantizedFormat, QuantizedWeight as QuantizedWeight
from omni_core.kernels.transfers import Transfers as Transfers
from omni_core.kinds.lora import check_loras as check_loras, listed_loras as listed_loras
from omni_core.kinds.tasks import task_output_as_json as task_output_as_json
from omni_core.model_files.hub import (
    UncachedFileError as UncachedFileError,
    fetch_model_files as fetch_model_files,
    hub_revision as hub_revision,
    list_model_files as list_model_files,
    model_file as model_file,
    read_model_json as read_model_json,
)
from omni_core.model_files.integrity import model_files_in as model_files_in
from omni_core.model_files.loaded_weights import loaded_weight_files as loaded_weight_files
from omni_core.model_files.measuring import measure_weights as measure_weights
from omni_core.model_files.quantized_checkpoints import (
    quantization_options as quantization_options,
    require_quantization_kernels as require_quantization_kernels,
    require_quantization_method as require_quantization_method,
    stored_quantization as stored_quantization,
    warn_if_expanded as warn_if_expanded,
)
from omni_core.model_files.unmapped import (
    open_without_mapping as open_without_mapping,
    streaming_weights as streaming_weights,
)
from omni_core.model_files.weights import (
    WeightFiles as WeightFiles,
    choose_variant as choose_variant,
    find_weights as find_weights,
    gguf_parts as gguf_parts,
    weight_files as weight_files,
)
from omni_core.noise import fresh_seed as fresh_seed
from omni_core.ranks.collectives import COLLECTIVES as COLLECTIVES, all_gather as all_gather, all_reduce as all_reduce
from omni_core.ranks.cut import Cut as Cut
from omni_core.ranks.group import Ranks as Ranks, current_ranks as current_ranks
from omni_core.ranks.layout import share_sizes as share_sizes
from omni_core.ranks.local import local_ranks as local_ranks
from omni_core.sdk.flags import ModelArgument as ModelArgument, with_flags as with_flags
from omni_core.sdk.graphs import capture_torch_graph as capture_torch_graph
from omni_core.sdk.installed import (
    check_model as check_model,
    choose_platform as choose_platform,
    installed_kinds as installed_kinds,
    load_plugins as load_plugins,
    resolve_settings as resolve_settings,
    share_settings as share_settings,
)
from omni_core.sdk.modes import (
    DISPATCH_MODES as DISPATCH_MODES,
    FUNCTION_MODES as FUNCTION_MODES,
    autocast_dtype as autocast_dtype,
)
from omni_core.sdk.modules import (
    COMPILED_BLOCKS as COMPILED_BLOCKS,
    WeightOwner as WeightOwner,
    compile_blocks as compile_blocks,
    compiled_modules as compiled_modules,
    owned_parameters as owned_parameters,
    replace_parameter as replace_parameter,
    stored_bytes as stored_bytes,
)
from omni_core.sdk.noise_scope import NoiseScope as NoiseScope, global_rng_state as global_rng_state
from omni_core.sdk.overrides import subclass_with as subclass_with, switched as switched
from omni_core.sdk.pausing import PausableThread as PausableThread, SlicedCall as SlicedCall
from omni_core.sdk.platforms import CudaLikePlatform as CudaLikePlatform, HostPlatform as HostPlatform
from omni_core.sdk.portable_noise import PortableNoise as PortableNoise
from omni_core.sdk.private_generator import private_draws as private_draws
from omni_core.sdk.probes import PLATFORM_OPS as PLATFORM_OPS, Probes as Probes, as_one_op as as_one_op
from omni_core.sdk.progress import progress_bar as progress_bar
from omni_core.sdk.random_ops import may_draw as may_draw
from omni_core.sdk.request_threads import RequestThreads as RequestThreads
from omni_core.sdk.sound_runner import SoundPlan as SoundPlan, SoundRunner as SoundRunner
from omni_core.sdk.tokenizing import (
    character_limit as character_limit,
    is_far_too_long as is_far_too_long,
    prefix_over_limit as prefix_over_limit,
    suffix_over_limit as suffix_over_limit,
    too_many_characters as too_many_characters,
)
from omni_core.sdk.transfers import TorchSideStream as TorchSideStream, pin_if_possible as pin_if_possible
from omni_core.sdk.transforms import Transforms as Transforms
from omni_core.settings import parse_table as parse_table
from omni_core.startup.cache_folder import (
    code_cache_folder as code_cache_folder,
    others_can_change as others_can_change,
)
from omni_core.startup.logs import (
    format_bytes as format_bytes,
    log_to_stderr as log_to_stderr,
    log_with_times as log_with_times,
    wants_loading_bars as wants_loading_bars,
)
from omni_core.worker import compute_context as compute_context
