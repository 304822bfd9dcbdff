import pytest

from warpwatch_agent.heartbeat import INTERVAL_S, Pace
from warpwatch_proto.v1 import agent_pb2


def sent(batches_count=True, acked_ago_s=5, at_third=None):
    """Which of nine statuses go out. From the third on, they have the fields in `at_third`."""
    pace, beats = Pace(), []
    for beat in range(9):
        now_s, fields = 1000 + beat * INTERVAL_S, {"time_ms": 0} | ((at_third or {}) if beat >= 2 else {})
        status = agent_pb2.Status(host="a", **fields)
        status.time_ms += now_s * 1000
        if pace.due(status, now_s, now_s - acked_ago_s):
            beats.append(beat)
        pace.batches_count = batches_count
    return beats


def test_while_batches_flow_a_status_with_no_news_goes_once_a_minute():
    assert sent() == [0, 4, 8]


def test_every_status_goes_to_an_older_collector_and_when_batches_stop():
    assert sent(batches_count=False) == sent(acked_ago_s=INTERVAL_S + 1) == list(range(9))


@pytest.mark.parametrize("news", [{"problems": ["hot"]}, {"spooled_samples": 80}, {"time_ms": -5_000}])
def test_news_goes_at_once(news):
    assert sent(at_third=news) == [0, 2, 6]
