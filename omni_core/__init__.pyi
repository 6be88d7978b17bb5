from .admission.call import Call as Call
from .engine import Engine as Engine, Status as Status
from .errors import (
    CacheFullError as CacheFullError,
    ContextLengthError as ContextLengthError,
    DeviceLostError as DeviceLostError,
    DeviceOutOfMemoryError as DeviceOutOfMemoryError,
    EngineDeadError as EngineDeadError,
    GenerationError as GenerationError,
    InvalidRequestError as InvalidRequestError,
    OmniError as OmniError,
    QueueFullError as QueueFullError,
    SetupError as SetupError,
)
from .executor import (
    BatchResult as BatchResult,
    Executor as Executor,
    Release as Release,
    ReplicaObserver as ReplicaObserver,
)
from .hookspecs import Command as Command, hookimpl as hookimpl
from .kernels.attention import (
    AttentionBackend as AttentionBackend,
    AttentionBatch as AttentionBatch,
    AttentionKernel as AttentionKernel,
    AttentionLayer as AttentionLayer,
    AttentionWindow as AttentionWindow,
    ScoreChanges as ScoreChanges,
    write_to_slots as write_to_slots,
)
from .kernels.base import Kernels as Kernels
from .kernels.recurrence import RecurrentKernels as RecurrentKernels, StateSlots as StateSlots
from .kind import RequestKind as RequestKind, Route as Route, RouteOptions as RouteOptions
from .kinds.chat import ChatRequest as ChatRequest
from .kinds.embedding import EmbedRequest as EmbedRequest
from .kinds.lora import Lora as Lora
from .kinds.scoring import ClassifyRequest as ClassifyRequest, RerankRequest as RerankRequest
from .kinds.speaking import SpeakRequest as SpeakRequest
from .kinds.tasks import RunRequest as RunRequest
from .kinds.transcription import TranscribeRequest as TranscribeRequest
from .kinds.visual import ImageRequest as ImageRequest, VideoRequest as VideoRequest
from .noise import GeneratorNoise as GeneratorNoise, NoiseSource as NoiseSource, NoiseStream as NoiseStream
from .omni import AsyncOmni as AsyncOmni, Omni as Omni
from .platform import Memory as Memory, Platform as Platform, SideStream as SideStream
from .probe import Probe as Probe
from .request import Request as Request, SeededRequest as SeededRequest
from .result import (
    FinishReason as FinishReason,
    Logprob as Logprob,
    Output as Output,
    Progress as Progress,
    Result as Result,
    Timing as Timing,
    ToolCall as ToolCall,
    TransformInfo as TransformInfo,
)
from .runner import (
    Batch as Batch,
    Checkpoint as Checkpoint,
    Outcome as Outcome,
    Prepared as Prepared,
    Preparer as Preparer,
    PreparerSpec as PreparerSpec,
    Runner as Runner,
    RunnerFamily as RunnerFamily,
    RunnerSpec as RunnerSpec,
    StageOutput as StageOutput,
    Tokens as Tokens,
    Work as Work,
)
from .scheduler import Cost as Cost, Job as Job, Limits as Limits, SchedulerInterface as SchedulerInterface
from .schedulers.fcfs import Scheduler as Scheduler
from .settings import AffectsNumbers as AffectsNumbers, Settings as Settings, SettingsSection as SettingsSection
from .startup.registry import get_platform as get_platform
from .transform import ModelSpec as ModelSpec, ModelTransform as ModelTransform
from .worker import Worker as Worker
