"""The Prometheus metrics that /metrics reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

SECONDS = (0.02, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("woq_requests", "Completions, by HTTP status.", ["status"], registry=registry)
        self.prompt_tokens = Counter("woq_prompt_tokens", "Tokens of prompts.", registry=registry)
        self.cached_tokens = Counter("woq_cached_tokens", "Those of them that a kept prefix had.", registry=registry)
        self.generated_tokens = Counter("woq_generated_tokens", "Tokens written.", registry=registry)
        self.running = Gauge("woq_sequences_running", "Sequences in the batch.", registry=registry)
        self.waiting = Gauge("woq_sequences_waiting", "Sequences in the queue.", registry=registry)
        self.kv_bytes = Gauge("woq_kv_cache_bytes", "Reserved for sequences, or kept as prefixes.", registry=registry)
        self.first_token = Histogram(
            "woq_time_to_first_token_seconds", "With the time in the queue.", buckets=SECONDS, registry=registry
        )
