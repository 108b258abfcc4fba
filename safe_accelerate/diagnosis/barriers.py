"""Finds the barrier that some ranks made more often than the rest."""

from .snapshot import BarrierSite


def surplus(ours: list[BarrierSite], theirs: list[BarrierSite]) -> list[BarrierSite]:
    """The lines that only one rank called barriers from, less those that mirror a line of the other rank.

    A barrier on each branch of an `if` is normal, and shows as two lines with the same number of calls.
    """
    our_places, their_places = ({site.places for site in sites} for sites in (ours, theirs))
    extra = [site for site in ours if site.places not in their_places]
    for mirror in (site for site in theirs if site.places not in our_places):
        if twins := [site for site in extra if abs(site.calls - mirror.calls) <= (mirror.calls > 1)]:
            extra.remove(min(twins, key=lambda site: (abs(site.calls - mirror.calls), abs(site.first - mirror.first))))
    return sorted(extra, key=lambda site: site.first)


def repeated(ours: list[BarrierSite], theirs: list[BarrierSite]) -> list[BarrierSite]:
    """The lines that both ranks called barriers from, and one more often, largest difference first."""
    their_calls = {site.places: site.calls for site in theirs}
    more = [site for site in ours if site.calls > their_calls.get(site.places, site.calls)]
    return sorted(more, key=lambda site: (their_calls[site.places] - site.calls, site.first))
