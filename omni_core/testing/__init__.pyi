from .census import OpUsage as OpUsage
from .kit import CheckResult as CheckResult, Conformance as Conformance
from .pytest_suite import ConformanceTests as ConformanceTests
from .tiny_model import TinyModel as TinyModel
