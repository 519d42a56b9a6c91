"""What a job can cost, and the time limit that keeps it within `max_cost`."""

import math

from launcher.contract.layout import DEFAULT_GRACE_SECONDS
from launcher.plan.choices import Choice
from launcher.plan.findings import Findings
from launcher.plan.model import Context, Cost
from launcher.spec.model import JobSpec


def instance_price(spec: JobSpec, instance_type: str, context: Context) -> float | None:
    """The spec's `hourly_price` is that of its first instance type alone."""
    own = spec.resources.hourly_price if instance_type == spec.resources.instance_type else None
    return own or context.hourly_prices.get(instance_type)


def run_limit(spec: JobSpec, walk: list[Choice], context: Context, findings: Findings) -> tuple[int, Cost]:
    """The first choice's MaxRuntimeInSeconds, and the cost at on-demand rates, which spot never exceeds."""
    resources, choice = spec.resources, walk[0]
    seconds = math.ceil(resources.max_run)
    if context.locations.is_local:
        return seconds, Cost(None, None)
    prices = {cluster: instance_price(spec, cluster.instance_type, context) for cluster in choice.clusters}
    if unknown := [cluster.instance_type for cluster, price in prices.items() if price is None]:
        if resources.max_cost and context.offline:
            findings.warn("resources.max_cost", f"the price of {unknown[0]} is not known offline; submit looks it up.")
        elif resources.max_cost:
            advice = (
                "Set resources.hourly_price."
                if unknown[0] == resources.instance_type
                else "Allow pricing:GetProducts, or take that type off the fallback list."
            )
            findings.refuse(
                "resources.max_cost", f"cannot be enforced, because the price of {unknown[0]} is unknown. {advice}"
            )
        return seconds, Cost(None, None)

    hourly = [cluster.instance_count * price for cluster, price in prices.items() if price is not None]
    dearest = max(hourly)
    worst = _worst_case(spec, walk, context)
    if resources.max_cost:
        left = resources.max_cost - context.spent
        affordable = math.floor(left / dearest * 3600 - _billed_after_the_limit(spec))
        if affordable < 1:
            findings.refuse("resources.max_cost", f"${left:,.2f} buys no training time at ${dearest:,.2f} an hour.")
        seconds = max(1, min(seconds, affordable))
        worst = min(worst or left, left)
    return seconds, Cost(round(hourly[0], 4), worst and round(worst, 2))


def _worst_case(spec: JobSpec, walk: list[Choice], context: Context) -> float | None:
    """Of the whole fallback list, with no budget. None where a price is unknown."""
    hours = (math.ceil(spec.resources.max_run) + _billed_after_the_limit(spec)) / 3600
    worst = 0.0
    for choice in reversed(walk):
        own = 0.0
        for cluster in choice.clusters:
            if (price := instance_price(spec, cluster.instance_type, context)) is None:
                return None
            own = max(own, cluster.instance_count * price * hours)
        # Spot hosts can be taken away at the last moment, and the next choice then has the whole of max_run again.
        worst = own + worst if choice.spec.spot else max(own, worst)
    return worst


def _billed_after_the_limit(spec: JobSpec) -> float:
    """The seconds of the grace period, and those in which the hosts are kept warm."""
    return DEFAULT_GRACE_SECONDS + (spec.resources.keep_alive or 0)
