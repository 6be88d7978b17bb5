from omni_core.sdk.flags import ModelArgument as Model, check_writable, with_flags
from omni_core.sdk.progress import progress_bar
