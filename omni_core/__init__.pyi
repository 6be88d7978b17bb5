from .engine import Engine as Engine
from .errors import (
    DeviceLostError as DeviceLostError,
    DeviceOutOfMemoryError as DeviceOutOfMemoryError,
    EngineDeadError as EngineDeadError,
    GenerationError as GenerationError,
    InvalidRequestError as InvalidRequestError,
    OmniError as OmniError,
    QueueFullError as QueueFullError,
    SetupError as SetupError,
)
from .executor import Executor as Executor
from .hookspecs import Command as Command, hookimpl as hookimpl
from .models import model_file as model_file
from .noise import GeneratorNoise as GeneratorNoise, NoiseSource as NoiseSource, NoiseStream as NoiseStream
from .omni import AsyncOmni as AsyncOmni, Omni as Omni
from .platform import Memory as Memory, Platform as Platform, switched as switched
from .probe import Probe as Probe
from .registry import get_platform as get_platform
from .request import (
    ChatRequest as ChatRequest,
    EmbedRequest as EmbedRequest,
    ImageRequest as ImageRequest,
    Request as Request,
    SeededRequest as SeededRequest,
    VideoRequest as VideoRequest,
)
from .result import Logprob as Logprob, Output as Output, Progress as Progress, Result as Result
from .runner import (
    Batch as Batch,
    Outcome as Outcome,
    Prepared as Prepared,
    Preparer as Preparer,
    Runner as Runner,
    RunnerFamily as RunnerFamily,
    RunnerSpec as RunnerSpec,
    StageOutput as StageOutput,
)
from .scheduler import Cost as Cost, Job as Job, Scheduler as Scheduler
from .settings import Settings as Settings, SettingsSection as SettingsSection
