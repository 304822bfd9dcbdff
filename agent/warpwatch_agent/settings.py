"""The `[agent]` table of the configuration."""

from dataclasses import dataclass, field
from pathlib import Path

from warpwatch_proto.limits import check_host_name, check_labels
from warpwatch_runtime.address import Address, addresses
from warpwatch_runtime.durable import default_folder


@dataclass(frozen=True)
class AgentSettings:
    collector: str = "127.0.0.1:7470"  # or several, with commas
    join: str | None = field(default=None, repr=False)
    state: Path = field(default_factory=lambda: default_folder("agent"))
    name: str | None = None
    labels: dict[str, str] = field(default_factory=dict)
    interval_s: float = 1
    batch_s: float = 10
    spool_mib: int = 512
    metrics: str | None = None  # where to serve /metrics
    policy: Path | None = None
    run_dir: Path | None = None
    join_file: Path | None = None  # in place of `join`
    node_token_file: Path | None = None  # from Kubernetes; it lets a new machine take an old one's name

    def __post_init__(self) -> None:
        object.__setattr__(self, "state", self.state.absolute())  # remote operators see it in remedies
        addresses(self.collector)
        if self.join and self.join_file:
            raise ValueError("give join or join_file, but not both.")
        if self.metrics is not None:
            Address.parse(self.metrics)
        check_labels(self.labels)
        if self.name is not None:
            check_host_name(self.name)
        if not 0.1 <= self.interval_s <= 900:
            raise ValueError("interval_s must be from 0.1 to 900.")
        if not 0.1 <= self.batch_s <= 60:
            raise ValueError("batch_s must be from 0.1 to 60.")
        if self.spool_mib < 1:
            raise ValueError("spool_mib must be 1 or more.")
