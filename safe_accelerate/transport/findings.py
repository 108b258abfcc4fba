"""What the user is told about a broken link."""

from collections.abc import Sequence

from ..diagnosis.report import Report, Row
from . import ladder
from .cache import Verdict
from .ladder import GLOO, Conclusion, Cure, Site

WHAT_TO_CHECK = (
    "Check that PCIe ACS is off (`sudo lspci -vvv | grep ACSCtl`), that the IOMMU is off or in passthrough mode "
    "(iommu=pt), that the driver is healthy (Xid errors in the kernel log), and that /dev/shm has enough shared memory."
)
_CHECKS = f"{WHAT_TO_CHECK} `safe-accelerate doctor` tests each pair of GPUs."
_NETWORK = "Between machines, also check NCCL_SOCKET_IFNAME, NCCL_IB_HCA and the firewall."


def export_line(cure: Cure) -> str:
    return f"export {ladder.spell(cure)}"


def repaired(verdict: Verdict, site: Site, rows: Sequence[Row], conclusion: Conclusion | None) -> Report:
    """With no `conclusion`, the verdict came from the cache."""
    cure = verdict.cure
    how = "over gloo, as no NCCL setting helped" if cure == GLOO else f"with {ladder.spell(cure)}"
    lines = [
        f"{'The start-up probe' if conclusion else 'An earlier probe'} found that {verdict.fault}.",
        f"The likely cost: {ladder.cost(cure)}.",
        "To start with this cure next time, put this line in the job script:",
        f"    {export_line(cure)}",
        *_left_alone(site),
        f"The machine itself still needs mending. {_CHECKS}",
    ]
    summary = f"the link between the GPUs is broken; the job goes on {how}"
    return _report(summary, lines, rows, conclusion, repaired=True, cure=cure)


def broken(conclusion: Conclusion, site: Site, rows: Sequence[Row]) -> Report:
    lines = ["What was tried:", *(f"    {ladder.spell(cure)}: {trial}" for cure, trial in conclusion.tried)]
    lines += _left_alone(site)
    if cure := conclusion.cure:
        lines.append(f"{ladder.spell(cure)} passes the probe, but {site.objection(cure)}.")
        if cure != GLOO or not site.engine:
            lines += [f"The likely cost: {ladder.cost(cure)}. To accept it, put this line in the job script:"]
            lines += [f"    {export_line(cure)}"]
    lines += [_CHECKS, *([_NETWORK] if site.several_hosts else [])]
    lines.append("If the link is only slow, raise SAFE_ACCELERATE_PROBE_TIMEOUT.")
    summary = f"the link between the GPUs is broken and could not be repaired: {conclusion.as_given}"
    return _report(summary, lines, rows, conclusion, repaired=False, cure=cure)


def _left_alone(site: Site) -> list[str]:
    return [f"Not tried, since you set them yourself: {', '.join(site.pinned)}."] if site.pinned else []


def _report(
    summary: str, lines: list[str], rows: Sequence[Row], conclusion: Conclusion | None, **details: object
) -> Report:
    report = Report.of("transport_fault", summary, "\n".join(lines), rows, retryable=True)
    report.update(details, cached=conclusion is None)
    if conclusion:
        report["suspects"] = conclusion.as_given.suspects
        report["tried"] = tried(conclusion)
        for row in report.ranks:
            result = conclusion.as_given.results[row["rank"]]
            row.update(state=result.text, device=result.device)
    return report


def tried(conclusion: Conclusion) -> list[dict[str, object]]:
    return [{"settings": cure, "result": trial.kind, "detail": str(trial)} for cure, trial in conclusion.tried]


def wrong_weights(rows: Sequence[Row], suspects: Sequence[int]) -> Report:
    summary = "the initial weights were damaged on their way to the ranks, twice, even over gloo"
    advice = (
        "The fault lies in the network, in host memory or in copies between the host and a GPU. Do not train on these "
        f"machines until it is found.\n{_CHECKS}"
    )
    return Report.of("transport_fault", summary, advice, rows, suspects, retryable=True)
