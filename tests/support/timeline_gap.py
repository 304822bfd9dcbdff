"""A trace whose longest gap is hard to show, and a check that a page's timeline shows it."""

import re

from playwright.sync_api import expect

from tests.support.browser import press
from tests.support.trace_builder import TraceBuilder

# What the canvas's next frame writes, and the boxes that it fills.
_NEXT_FRAME = """async (canvas) => {
  const pen = canvas.getContext("2d"), frame = { texts: [], boxes: [], height: canvas.clientHeight };
  pen.fillText = (text, x, y) => y > 0 && y < frame.height && frame.texts.push(text);
  pen.fillRect = (x, y, width, height) => frame.boxes.push({ width, height });
  canvas.closest("[role=application]").dispatchEvent(new Event("scroll"));
  await new Promise(requestAnimationFrame);
  delete pen.fillText;
  delete pen.fillRect;
  return frame;
}"""


def crowded_trace(streams=40):
    """Many streams work at the start. Seconds later, a quiet thread ends a gap of 30 ms at 3,001 ms."""
    builder = TraceBuilder()
    for stream in range(streams):
        builder.kernel("warm_up", 100 + 10 * stream, 500, stream=20 + stream)
    builder.kernel("long", 200, 3_000_800, stream=19)
    builder.range("before", 2_990_000, 11_500, tid=7).range("tracker", 3_001_600, 29_000, tid=7)
    builder.kernel("after", 3_031_000, 3_000_000, stream=19, tid=7)
    return builder.kernel("last", 6_000_000, 500, stream=20).build()


def check_longest_gap(page):
    """`page` shows the `crowded_trace`."""
    timeline = page.get_by_role("application")
    status = timeline.locator("+ [role=status]")

    def after(key, text):
        page.keyboard.press(key)
        expect(status).to_have_text(re.compile(text))

    expect(status).to_contain_text("Point at an event")
    assert "thread 7" not in timeline.locator("canvas").evaluate(_NEXT_FRAME)["texts"]
    press(page, "Go to the longest gap")
    gap = "^A gap of 30 ms, at 3,001.000 ms, ended by thread 7, mostly CPU stage: tracker"
    expect(status).to_have_text(re.compile(gap))
    expect(timeline).to_be_in_viewport(ratio=0.99)
    frame = timeline.locator("canvas").evaluate(_NEXT_FRAME)
    assert {"Idle, by cause", "thread 7 · ends the gap", "CUDA calls"} <= set(frame["texts"])
    assert "CPU stage: tracker" in frame["texts"]
    assert any(box["width"] > 100 and box["height"] >= frame["height"] for box in frame["boxes"])

    after("ArrowDown", r"^tracker: 29 ms.*thread 7, NVTX")
    after("ArrowDown", r"^cudaLaunchKernel.* at 3,030.995 ms")
    after("ArrowDown", r"^after: .*Stream 19")
    after("ArrowDown", r"^Nothing near 3,001.000 ms.*Stream 20")
    page.keyboard.press("0")
    page.keyboard.press("ArrowUp")
    after("ArrowDown", r"^Nothing near 3,001.000 ms.*Stream 20")
    page.keyboard.press("ArrowUp")
    page.keyboard.press("ArrowUp")
    after("ArrowUp", "^tracker")
    after("ArrowUp", gap)
    page.keyboard.press("Enter")

    page.keyboard.press("Escape")
    after("ArrowDown", "Stream 19")
