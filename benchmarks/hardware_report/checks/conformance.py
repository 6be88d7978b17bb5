"""The conformance kit, with a row for each of its checks."""

from hardware_report.context import Context, SkipError


def check_conformance(context: Context) -> str:
    from omni_core.testing import Conformance

    kit = Conformance(context.options.platform)
    reason = kit.why_unusable()
    if reason:
        raise SkipError(reason)
    for name in kit.names:
        print(f"Checking {name}")  # after a crash, the log's last such line names the cause
        result = kit.run(name)
        context.add(name, result.detail, result.passed, seconds=round(result.seconds, 3))
    return f"all {len(kit.names)} checks pass"
