from .checkpoints import (
    choose_variant as choose_variant,
    measure_weights as measure_weights,
    weight_files as weight_files,
)
from .compute import autocast_dtype as autocast_dtype, compute_context as compute_context
from .error_text import describe as describe, list_problems as list_problems, not_finite as not_finite
from .exact_kernels import ExactKernels as ExactKernels
from .flags import ModelArgument as ModelArgument, with_flags as with_flags
from .graph_inputs import Columns as Columns, GraphInputs as GraphInputs, PageBuffers as PageBuffers
from .graphs import capture_torch_graph as capture_torch_graph
from .host import usable_cores as usable_cores
from .hub import (
    UncachedFileError as UncachedFileError,
    fetch_model_files as fetch_model_files,
    hub_revision as hub_revision,
    list_model_files as list_model_files,
    model_file as model_file,
)
from .input_files import InputFile as InputFile, input_file as input_file, piped_text as piped_text
from .input_formats import Line as Line
from .installed import (
    check_model as check_model,
    choose_platform as choose_platform,
    installed_kinds as installed_kinds,
    load_plugins as load_plugins,
    resolve_settings as resolve_settings,
    share_settings as share_settings,
)
from .loaded_weights import loaded_weight_files as loaded_weight_files
from .logs import (
    format_bytes as format_bytes,
    log_to_stderr as log_to_stderr,
    log_with_times as log_with_times,
    wants_loading_bars as wants_loading_bars,
)
from .media import require_mp4_writer as require_mp4_writer, without_alpha as without_alpha, write_mp4 as write_mp4
from .modules import (
    WeightOwner as WeightOwner,
    compile_blocks as compile_blocks,
    compiled_modules as compiled_modules,
    owned_parameters as owned_parameters,
    replace_parameter as replace_parameter,
    stored_bytes as stored_bytes,
)
from .native_op import LiveOp as LiveOp, NativeOp as NativeOp, watching_native_ops as watching_native_ops
from .noise_scope import NoiseScope as NoiseScope, global_rng_state as global_rng_state
from .output_files import (
    OutputGuard as OutputGuard,
    check_writable as check_writable,
    streamed_file as streamed_file,
    write_text_file as write_text_file,
    written_aside as written_aside,
)
from .overrides import switched as switched
from .pci import PciDevice as PciDevice, pci_devices as pci_devices
from .pictures import (
    decode_picture as decode_picture,
    open_picture_header as open_picture_header,
    refusing_bad_picture as refusing_bad_picture,
)
from .portable_noise import PortableNoise as PortableNoise
from .preparation import report_preparation_cost as report_preparation_cost
from .private_generator import private_draws as private_draws
from .probes import PLATFORM_OPS as PLATFORM_OPS, Probes as Probes, as_one_op as as_one_op
from .progress import progress_bar as progress_bar
from .quantized_checkpoints import (
    require_quantization_kernels as require_quantization_kernels,
    require_quantization_method as require_quantization_method,
    stored_quantization as stored_quantization,
    warn_if_expanded as warn_if_expanded,
)
from .quantized_weight import QuantizedFormat as QuantizedFormat, QuantizedWeight as QuantizedWeight
from .remote_workers import (
    ReplicaHandle as ReplicaHandle,
    SupervisedExecutor as SupervisedExecutor,
    run_worker as run_worker,
)
from .seeds import fresh_seed as fresh_seed
from .stored_requests import provenance as provenance, reply_record as reply_record, request_hash as request_hash
from .tokenizing import (
    character_limit as character_limit,
    is_far_too_long as is_far_too_long,
    prefix_over_limit as prefix_over_limit,
    suffix_over_limit as suffix_over_limit,
    too_many_characters as too_many_characters,
)
from .transcripts import (
    TranscriptFormat as TranscriptFormat,
    format_transcript as format_transcript,
    needs_timestamps as needs_timestamps,
)
from .transfers import TorchSideStream as TorchSideStream, pin_if_possible as pin_if_possible
from .transforms import Transforms as Transforms
from .unmapped import open_without_mapping as open_without_mapping, streaming_weights as streaming_weights
