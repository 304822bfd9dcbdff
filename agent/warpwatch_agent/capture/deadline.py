"""Where the first release had `within`."""

from warpwatch_agent.tasks import within

__all__ = ["within"]
