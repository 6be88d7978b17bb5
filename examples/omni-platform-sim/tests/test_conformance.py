from omni_core.testing import ConformanceTests


class TestSim(ConformanceTests):
    platform = "sim"
    require_device = True
