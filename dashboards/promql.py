"""The pieces of PromQL that the dashboards are made of.

`{@}` stands for the dashboard's variables as matchers, and `[~]` for the rate interval.
"""

HOSTS = "@hosts"
"""The matchers for a metric that has no `service` or `network` label."""
SERVICES = "@services"
"""Those for one that has a `service` label, but no `network`."""
RUNS = "inference_duration_seconds_count"
COMPUTE = "inference_duration_seconds_sum"
LAYER_TIME = "layer_duration_seconds_sum"
RANGE = "[$__range]"
EARLIER = "[$__range] offset $earlier"
NETWORK = "{{service}} {{network}}"
LAYER = "{{service}} {{layer}}"
BY_LAYER = "service, layer"
"""Two services' networks of one name may be different models, so their layers are kept apart."""
FINDINGS = "max by (service, network, cause, layer) (layertap_finding_cost_seconds{@})"
"""Each collector explains its own host, so a finding's cost is that on the worst one."""


def rate(metric: str, by: str = "", window: str = "[~]", matchers: str = "@") -> str:
    grouping = f" by ({by}) " if by else ""
    name = metric if metric.startswith("gen_ai_") else f"layertap_{metric}"
    return f"sum{grouping}(rate({name}{{{matchers}}}{window}))"


def gauge(metric: str, by: str = "", how: str = "sum", matchers: str = "@") -> str:
    grouping = f" by ({by}) " if by else ""
    return f"{how}{grouping}(layertap_{metric}{{{matchers}}})"


def ratio(numerator: str, denominator: str, match: str = "") -> str:
    """PromQL for a ratio that is absent, not NaN, while nothing runs: NaN would upset `topk`."""
    return f"{numerator} / {match + ' ' if match else ''}({denominator} > 0)"


def quantile(q: float, metric: str, by: str = "le, service, network") -> str:
    return f"histogram_quantile({q}, {rate(f'{metric}_seconds_bucket', by)})"


def quantiles(metric: str) -> dict[str, str]:
    return {f"{NETWORK} p{q * 100:g}": quantile(q, metric) for q in (0.5, 0.99)}


def per_inference(metric: str, by: str, window: str = "[~]") -> str:
    """PromQL for a counter's increase in the mean inference of each service."""
    runs = rate(RUNS, "service", window)
    return ratio(rate(metric, by, window), runs, "on (service) group_left ()")


def layer_mean(window: str) -> str:
    """PromQL for each layer's time in the mean inference, however often it is called in one.

    It groups by name alone, so that a layer which has changed backend is compared with itself.
    """
    return per_inference(LAYER_TIME, BY_LAYER, window)


def top_layers(series: str) -> str:
    """PromQL that limits `series` to the ten costliest layers of the whole range.

    A bare `topk` would choose anew at each step.
    """
    costs = rate(LAYER_TIME, BY_LAYER, f"{RANGE} @ end()")
    return f"({series}) and on ({BY_LAYER}) topk(10, {costs})"


def per_layer_second(counter: str, by: str) -> str:
    """PromQL for a counter's increase for each second spent in layers."""
    return ratio(rate(counter, by), rate(LAYER_TIME, by))


def fact_mean(*facts: str) -> str:
    """PromQL for the mean of each of these facts, over the inferences where it was measured."""
    matchers, by = f'@, fact=~"{"|".join(facts)}"', "service, network, fact"
    total, count = (rate(f"inference_fact_{x}", by, matchers=matchers) for x in ("sum", "count"))
    return ratio(total, count)
