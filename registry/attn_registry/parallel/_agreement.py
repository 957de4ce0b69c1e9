"""Before data moves, the ranks agree that they make the same call, and on a backend that suits them all."""

import dataclasses
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .._batch.sequences import HostSequences
from .._data.errors import AttentionError
from .._data.findings import Rejection
from .._data.platform import Platform
from .._data.selection import NO_BACKEND, NoBackendError, Selection, for_component
from .._data.spec import Spec
from .._data.text import describe_error, listed
from .._machine.resolve import device_platform
from .._registry.registry import Registry
from .._run.binding.construct import construct
from .._run.binding.layer import shared_layer
from .._run.calling.attend import attend
from .._run.planning.plan import Plan
from .._select.request import Demand, Request
from .._select.select import announce, cached_decision
from ..toolkit import Call, Result
from ._mesh import Mesh


class Proposal(NamedTuple):
    """One rank's side of a call."""

    registry: Registry
    request: Request
    device: torch.device
    #: The kinds of local call that it may make. One backend must serve them all.
    specs: tuple[Spec, ...]
    #: What must be the same on every rank, in words.
    signature: str
    lengths: tuple[int, int] = (0, 0)

    @property
    def platforms(self) -> tuple[Platform]:
        return (device_platform(str(self.device)),)


@dataclass(frozen=True)
class Agreement:
    registry: Registry
    #: Names the agreed backend first, and then those that may take the calls beyond its limits.
    request: Request
    selection: Selection

    def attend(self, spec: Spec, call: Call, sequences: HostSequences | None = None) -> Result:
        layer = shared_layer(self.registry, spec, self.request)
        result = attend(layer, call, None if sequences is None else Plan(layer, sequences))
        return result if isinstance(result, tuple) else (result, None)


class _Offer(NamedTuple):
    #: The backends and variants that a rank could use, best first.
    names: list[str]
    #: Why not the others.
    reasons: dict[str, list[str]]
    platform: str


def meet(mesh: Mesh, propose: Callable[[], Proposal]) -> tuple[Agreement, list[list[list[int]]]]:
    """The agreement, and every rank's lengths. If `propose` fails on any rank, all raise the same error.

    Once the ranks have agreed on a kind of call, this costs one gather of a few numbers.
    """
    try:
        proposal, fault = propose(), None
    except Exception as error:
        proposal, fault = None, error
    known: Agreement | None = proposal.registry._catalog().memo.get(_key(mesh, proposal)) if proposal else None
    own = [_digest(proposal and proposal.signature), _digest(known.selection.pin if known else None)]
    table = mesh.gather_numbers([*own, *(proposal.lengths if proposal else (0, 0))])
    signatures, choices = ({row[column] for rows in table for row in rows} for column in (0, 1))

    if proposal is None or len(signatures) > 1:
        _share_fault(mesh, fault)
        assert proposal is not None
        calls = mesh.gather_objects(proposal.signature)
        raise AttentionError(f"The ranks make different calls. Give them the same arguments.\n{_by_rank(calls)}")
    if known is None or len(choices) > 1:
        known = _agree(mesh, proposal)
        proposal.registry._catalog().memo.put(_key(mesh, proposal), known)
    return known, [[row[2:] for row in rows] for rows in table]


def _key(mesh: Mesh, proposal: Proposal) -> tuple[object, ...]:
    return "agreement", mesh.ring.members, mesh.ulysses.members, proposal.request, proposal.device, proposal.specs


def _digest(text: str | None) -> int:
    return 1 + zlib.crc32(text.encode()) if text else 0


def _share_fault(mesh: Mesh, fault: Exception | None) -> None:
    text = fault and (str(fault) if isinstance(fault, AttentionError) else describe_error(fault))
    if faults := {rank: each for rank, each in mesh.gather_objects(text).items() if each}:
        raise AttentionError(f"A rank cannot make this call.\n{_by_rank(faults)}") from fault


def _agree(mesh: Mesh, proposal: Proposal) -> Agreement:
    failures: dict[str, Rejection] = {}
    while True:
        try:
            offer, fault = _offer(proposal, failures), None
        except Exception as error:
            offer, fault = None, error
        offers: dict[int, _Offer] = mesh.gather_objects(offer)
        if not all(offers.values()):
            _share_fault(mesh, fault)
        lists = [each.names for each in offers.values()]
        common = [name for name in lists[0] if all(name in names for names in lists)]
        if not common:
            raise AttentionError(_no_backend(proposal, offers))
        # The best by all ranks' own orders; the first rank's breaks a tie.
        common.sort(key=lambda name: sum(names.index(name) for names in lists))
        failure = _start(proposal, common[0])
        if not any(mesh.gather_objects(failure).values()):
            return _settled(proposal, common, offers, failures)
        # The next round's offers tell the others why.
        failures |= {common[0]: failure} if failure else {}


def _offer(proposal: Proposal, failures: Mapping[str, Rejection]) -> _Offer:
    catalog, platforms = proposal.registry._catalog(), proposal.platforms
    decisions = [cached_decision(catalog, spec, platforms, proposal.request, failures) for spec in proposal.specs]
    names = [name for name in decisions[0].acceptable if all(name in each.acceptable for each in decisions)]
    reasons: dict[str, list[str]] = {}
    for decision in decisions:
        for name, rejections in decision.verdict.rejected.items():
            found = [str(each) for each in rejections if name not in decision.acceptable]
            reasons[name] = list(dict.fromkeys([*reasons.get(name, []), *found]))
    return _Offer(names, {name: found for name, found in reasons.items() if found}, str(platforms[0]))


def _pinned(proposal: Proposal, names: Sequence[str]) -> Request:
    chain = tuple(map(proposal.registry._catalog().target, names))
    return dataclasses.replace(proposal.request, demand=Demand(chain, "the ranks' agreement", "layer"))


def _start(proposal: Proposal, name: str) -> Rejection | None:
    """Constructs the kernels now, while a failure can still be told to the others."""
    catalog, platforms = proposal.registry._catalog(), proposal.platforms
    try:
        for spec in proposal.specs:
            construct(catalog, spec, platforms, _pinned(proposal, [name]))
    except NoBackendError as error:
        return Rejection("constructor", f"failed to start: {describe_error(error.__cause__ or error)}")
    return None


def _settled(
    proposal: Proposal, common: Sequence[str], offers: Mapping[int, _Offer], failures: Mapping[str, Rejection]
) -> Agreement:
    """The selection shows why this rank's own favourites lost."""
    catalog, platforms = proposal.registry._catalog(), proposal.platforms
    own = cached_decision(catalog, proposal.specs[0], platforms, proposal.request, failures).acceptable
    lost = dict(failures)
    for name in own[: own.index(common[0])]:
        backend = catalog.target(name).backend
        causes = [
            f"on rank {rank}: {' '.join(offer.reasons.get(name) or offer.reasons.get(backend) or ['is not there'])}"
            for rank, offer in offers.items()
            if name not in offer.names
        ]
        lost[name] = Rejection("other_rank", causes[0] if causes else f"the ranks together prefer {common[0]}")
    selection = announce(catalog, cached_decision(catalog, proposal.specs[0], platforms, proposal.request, lost))
    return Agreement(proposal.registry, _pinned(proposal, common), selection)


def _no_backend(proposal: Proposal, offers: Mapping[int, _Offer]) -> str:
    def describe(offer: _Offer) -> str:
        lines = [f"    {name}: {reason}" for name, reasons in offer.reasons.items() for reason in reasons]
        return "\n".join([f"{offer.platform} could use {listed(offer.names)}", *lines])

    ranks = _by_rank({rank: describe(offer) for rank, offer in offers.items()})
    return (
        f"{NO_BACKEND}{for_component(proposal.request.component)} on every rank.\n  Call: {proposal.signature}\n{ranks}"
    )


def _by_rank(texts: Mapping[int, str]) -> str:
    """Ranks with the same text share a line."""
    ranks: dict[str, list[int]] = {}
    for rank, text in texts.items():
        ranks.setdefault(text, []).append(rank)
    return "\n".join(f"  Rank{'s' * (len(own) > 1)} {listed(own, 'and')}: {text}" for text, own in ranks.items())
