"""Every capture tool. A target that several could capture gets the first."""

from warpwatch_agent.capture.registry import Answerer
from warpwatch_agent.capture.tools.ncu import NcuTool
from warpwatch_agent.capture.tools.nsys import NsysTool
from warpwatch_agent.capture.tools.probe import ProbeTool
from warpwatch_agent.capture.tools.tool import Tool


def make_tools(ncu_filter: Answerer | None = None) -> list[Tool]:
    return [ProbeTool(), NsysTool(), NcuTool(ncu_filter)]
