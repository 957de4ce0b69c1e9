"""For the `deployment_rules` hook: what a plugin can say about a backend in a server."""

from ._data.rules import Claims, GiveWay, GraphOff, Pages, Phase, Refuse, Rule, ServerName, Serves

__all__ = ["Claims", "GiveWay", "GraphOff", "Pages", "Phase", "Refuse", "Rule", "ServerName", "Serves"]
