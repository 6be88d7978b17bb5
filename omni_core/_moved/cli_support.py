from omni_core.sdk.flags import ModelArgument as Model, with_flags
from omni_core.sdk.output_files import check_writable
from omni_core.sdk.progress import progress_bar
