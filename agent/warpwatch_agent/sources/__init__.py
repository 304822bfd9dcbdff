"""Sources of samples. Each reads one kind of hardware, to the contract in `source.py`."""

from pathlib import Path

from warpwatch_agent.sources.source import Source

_LONGEST_WAIT_S = 2


def open_sources(interval_s: float, root: Path = Path("/")) -> list[Source]:
    """The sources that suit this host. Opening never fails: a source reports its trouble when read."""
    # Imported here, so that a host loads only the code for its own kind of GPU, and a replay none.
    from warpwatch_agent.kubernetes.pods import node_pods
    from warpwatch_agent.sources.host import HostSource
    from warpwatch_agent.sources.jetson.board import is_jetson

    wait_s = min(0.4 * interval_s, _LONGEST_WAIT_S)
    pods = node_pods(root)
    others: list[Source] = [HostSource(root), pods] if pods.on_a_node else [HostSource(root)]
    if is_jetson(root):
        from warpwatch_agent.sources.jetson.source import JetsonSource

        return [JetsonSource(interval_s, wait_s, root), *others]

    from warpwatch_agent.sources.nvml.source import NvmlSource

    return [NvmlSource(wait_s, root), *others]
