"""The list of checks, in the order in which they run.

To add one, write a function that takes a `Context`, adds rows with `context.add`, and returns a summary, and list it
here. A row with `passed=False` fails the check, and so does an exception. Raise `SkipError` if it cannot run.

The report's own process imports these modules, so they import torch and the model libraries only inside functions.
"""

from functools import partial

from hardware_report.checks import (
    architectures,
    chat_speed,
    conformance,
    environment,
    noise,
    parity,
    ranks,
    speed,
    speedups,
    text_engine,
)
from hardware_report.context import Check
from hardware_report.models.workloads import MODELS

CHECKS = [
    Check("environment", "The device, the host and the libraries.", environment.describe_environment),
    Check("conformance", "Whether the platform does all that the runtime asks of it.", conformance.check_conformance),
    Check("noise-host", "Whether a seed gives the same noise here as on any other machine.", noise.check_host_noise),
    Check("noise-device", "Whether the device's own generator is emulated correctly.", noise.check_device_noise),
    *[
        Check(f"parity-{name}", f"{title}, compared with the CPU in float32.", partial(parity.check_parity, name))
        for name, title in MODELS.items()
    ],
    Check("text-engine", "Whether the fast ways to run a language model work here.", text_engine.check_text_engine),
    Check(
        "speed-chat",
        f"{MODELS['chat']}, timed beside the stock library and the memory's limit.",
        chat_speed.measure_chat_speed,
        time_limit=900,  # it saves 16 GB of weights, loads them three times, and compiles twice
    ),
    *[
        Check(f"speed-{name}", f"{title}, timed beside the stock library.", partial(speed.measure_speed, name), 900)
        for name, title in MODELS.items()
        if name != "chat"
    ],
    *[
        Check(
            f"speed-{name}",
            f"{title}, timed beside the stock library.",
            partial(architectures.measure_architecture, name),
            time_limit=900,
        )
        for name, title in architectures.ARCHITECTURES.items()
    ],
    Check("speed-ranks", f"{MODELS['chat']}, split across two devices.", ranks.measure_two_ranks, time_limit=1800),
    Check(
        "speedups-speculation",
        f"{MODELS['chat']}, timed with n-gram drafts and without.",
        architectures.measure_speculation,
        time_limit=1800,
    ),
    *[
        Check(
            f"speedups-{name}",
            f"{MODELS[name]}, timed under the settings that change its speed.",
            partial(speedups.measure_speedups, name),
            time_limit=1800,  # it loads the model for each setting
        )
        for name in speedups.VARIANTS
    ],
]
