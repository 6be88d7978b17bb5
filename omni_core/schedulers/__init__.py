"""The built-in implementations of `SchedulerInterface`."""
