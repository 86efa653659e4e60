"""A pool's metrics, for Prometheus."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

import jaxsample as js


class PoolCollector(Collector):
    """Reads the pool at each scrape."""

    def __init__(self, pool: js.RequestPool) -> None:
        self.pool = pool

    def collect(self) -> Iterator[Metric]:
        now = self.pool.metrics()
        yield GaugeMetricFamily("jaxsample_waiting", "Outputs that wait for a slot.", now.waiting)
        yield GaugeMetricFamily("jaxsample_running", "Outputs that hold a slot.", now.running)
        yield GaugeMetricFamily("jaxsample_uncollected", "Steps that are not yet collected.", now.uncollected)
        yield CounterMetricFamily("jaxsample_preemptions", "Slots taken from outputs.", now.preemptions)
        yield CounterMetricFamily("jaxsample_mask_seconds", "Time spent on grammar masks.", now.mask_seconds)
        finished = CounterMetricFamily(
            "jaxsample_finished", "Outputs that ended.", labels=["reason", "cause"]
        )
        for labels, count in now.finished.items():
            finished.add_metric(labels, count)
        yield finished
