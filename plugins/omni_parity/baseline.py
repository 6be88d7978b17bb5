"""What the reference itself does under a harmless change, for a report to show beside the candidate."""

import logging
from collections.abc import Callable

from omni_core import OmniError
from omni_parity.capture.stored.recording import Recording
from omni_parity.capture.stored.requests import keep_array
from omni_parity.compare.screening import screen
from omni_parity.ops.jitter import coarsest_epsilon
from omni_parity.report.schema import Baseline
from omni_parity.report.summary import summarise_measures
from omni_parity.target import Target

_SERVERS_STREAMS = ("host", "cuda-h100", "cuda-a100")
_log = logging.getLogger("omni_core")


def measure_baseline(open_target: Callable[..., Target], recording: Recording, dtype: str) -> Baseline | None:
    """Screen the cases on the reference's device in another dtype. `open_target` loads it with other settings."""
    if dtype == recording.dtype or recording.setup.facts.get("setting.bit_exact"):
        return None
    try:
        with open_target(dtype=dtype) as target:
            reports = [each.report for each in screen(target, recording.cases, 0, coarsest_epsilon(dtype))]
    except OmniError as error:
        _log.warning("the recording has no baseline, as the reference cannot run in %s: %s", dtype, error)
        return None
    return Baseline(
        target=target.name,
        dtype=dtype,
        num_equal=sum(bool(report.is_equal) for report in reports),
        measures=summarise_measures({number: report.accuracy for number, report in enumerate(reports, 1)}),
    )


def add_other_streams(reference: Target, recording: Recording) -> None:
    """Give the first case the picture of each noise stream that servers use."""
    first = recording.cases[0]
    for stream in _SERVERS_STREAMS if recording.kind == "image" else ():
        if stream != first.stream:
            other = reference.replay(first, f"with the noise of {stream}", None, generator_device=stream)
            pixels = other.array(other.output)
            if pixels is not None:
                first.other_streams[stream] = keep_array(first, pixels)
