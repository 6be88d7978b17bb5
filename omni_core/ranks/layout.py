"""How an engine's workers are arranged."""

from typing import NamedTuple, Self

from omni_core.settings import Settings


class Layout(NamedTuple):
    """Each replica is a chain of stages, and each stage is computed by some ranks. Each rank is a worker."""

    replicas: int = 1
    stages: int = 1
    ranks: int = 1

    @classmethod
    def of(cls, settings: Settings) -> Self:
        ranks = settings.tensor_parallel_size * settings.sequence_parallel_size
        return cls(settings.data_parallel_size, settings.pipeline_parallel_size, ranks)

    @property
    def num_workers(self) -> int:
        return self.replicas * self.stages * self.ranks

    def worker_number(self, replica: int, stage: int, rank: int) -> int:
        """A worker's place among all of them. The ranks of a stage are neighbours."""
        return (replica * self.stages + stage) * self.ranks + rank


def share_sizes(total: int, num_ranks: int) -> list[int]:
    """How many of some items each rank gets. The first ranks get one more if they do not divide evenly."""
    size, remainder = divmod(total, num_ranks)
    return [size + (rank < remainder) for rank in range(num_ranks)]
