from .census import OpUsage as OpUsage
from .fixed_weights import fix_weights as fix_weights
from .kit import CheckResult as CheckResult, Conformance as Conformance
from .pytest_suite import ConformanceTests as ConformanceTests
from .tiny_model import TinyModel as TinyModel
