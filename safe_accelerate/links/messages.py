"""Writes the reports that tell the user about a broken link."""

from collections.abc import Sequence

from ..report.schema import Report, Row
from . import workarounds
from .cache import CachedResult
from .workarounds import GLOO, Constraints, NcclEnv, SearchResult

WHAT_TO_CHECK = (
    "Check that PCIe ACS is off (`sudo lspci -vvv | grep ACSCtl`), that the IOMMU is off or in passthrough mode "
    "(iommu=pt), that the driver is healthy (Xid errors in the kernel log), and that /dev/shm has enough shared memory."
)
_CHECKS = f"{WHAT_TO_CHECK} `safe-accelerate doctor` tests each pair of GPUs."
_NETWORK = "Between machines, also check NCCL_SOCKET_IFNAME, NCCL_IB_HCA and the firewall."


def export_line(env: NcclEnv) -> str:
    return f"export {workarounds.format_env(env)}"


def repaired(
    cached: CachedResult, constraints: Constraints, rows: Sequence[Row], search: SearchResult | None
) -> Report:
    """Returns the report that the job continues with a workaround. `search` is None if the result was cached."""
    env = cached.env
    how = "over gloo, as no NCCL setting helped" if env == GLOO else f"with {workarounds.format_env(env)}"
    lines = [
        f"{'The start-up probe' if search else 'An earlier probe'} found that {cached.fault}.",
        f"The likely cost: {workarounds.cost(env)}.",
        "To start with this cure next time, put this line in the job script:",
        f"    {export_line(env)}",
        *_left_alone(constraints),
        f"The machine itself still needs mending. {_CHECKS}",
    ]
    summary = f"the link between the GPUs is broken; the job goes on {how}"
    return _report(summary, lines, rows, search, repaired=True, cure=env)


def broken(search: SearchResult, constraints: Constraints, rows: Sequence[Row]) -> Report:
    """Returns the report of a link that could not be repaired, with everything that was tried."""
    lines = ["What was tried:", *(f"    {workarounds.format_env(env)}: {result}" for env, result in search.tried)]
    lines += _left_alone(constraints)
    if env := search.env:
        lines.append(f"{workarounds.format_env(env)} passes the probe, but {constraints.objection(env)}.")
        if env != GLOO or not constraints.engine:
            lines += [f"The likely cost: {workarounds.cost(env)}. To accept it, put this line in the job script:"]
            lines += [f"    {export_line(env)}"]
    lines += [_CHECKS, *([_NETWORK] if constraints.several_hosts else [])]
    lines.append("If the link is only slow, raise SAFE_ACCELERATE_PROBE_TIMEOUT.")
    summary = f"the link between the GPUs is broken and could not be repaired: {search.as_given}"
    return _report(summary, lines, rows, search, repaired=False, cure=env)


def _left_alone(constraints: Constraints) -> list[str]:
    """Returns a line that names the variables which were not changed because the user set them, if there are any."""
    return [f"Not tried, since you set them yourself: {', '.join(constraints.pinned)}."] if constraints.pinned else []


def _report(
    summary: str, lines: list[str], rows: Sequence[Row], search: SearchResult | None, **details: object
) -> Report:
    report = Report.of("transport_fault", summary, "\n".join(lines), rows, retryable=True)
    report.update(details, cached=search is None)
    if search:
        report["suspects"] = search.as_given.suspects
        report["tried"] = tried(search)
        for row in report.ranks:
            result = search.as_given.results[row["rank"]]
            row.update(state=result.text, device=result.device)
    return report


def tried(search: SearchResult) -> list[dict[str, object]]:
    """Returns each probe of the search, with its settings and result, as JSON data."""
    return [{"settings": env, "result": result.kind, "detail": str(result)} for env, result in search.tried]


def wrong_weights(rows: Sequence[Row], suspects: Sequence[int]) -> Report:
    """Returns the report that the initial weights arrived damaged even over gloo."""
    summary = "the initial weights were damaged on their way to the ranks, twice, even over gloo"
    advice = (
        "The fault lies in the network, in host memory or in copies between the host and a GPU. Do not train on these "
        f"machines until it is found.\n{_CHECKS}"
    )
    return Report.of("transport_fault", summary, advice, rows, suspects, retryable=True)
