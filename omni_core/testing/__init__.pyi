from ._kit import CheckResult as CheckResult, Conformance as Conformance
from ._pytest import ConformanceTests as ConformanceTests
from ._tiny_model import TinyModel as TinyModel
