"""Gives a model configs of its own. Transformers reads the attention's name from them, and models may share one."""

import copy
import operator
from collections.abc import Iterable
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from .transformers_layers import IMPLEMENTATION

_NAME = "_attn_implementation_internal"


class ConfigCopies:
    """A shallow copy of each config that a model holds. Apart from the attention's name, each follows its original."""

    def __init__(self, model: nn.Module, switched: Iterable[Any]) -> None:
        self._held = [
            (module, name, value)
            for module in model.modules()
            for name, value in vars(module).items()
            if isinstance(value, PreTrainedConfig)
        ]
        #: Each original, its copy, and the original's fields when the two last agreed.
        self._pairs: list[tuple[Any, Any, dict[str, Any]]] = []
        for module, name, config in self._held:
            vars(module)[name] = self._copy_of(config)
        for config in switched:
            # The public setter also changes nested configs, whether or not their models can follow.
            setattr(self._copy_of(config), _NAME, IMPLEMENTATION)

    def _copy_of(self, config: Any) -> Any:
        for original, own, _ in self._pairs:
            if original is config:
                return own
        own = copy.copy(config)
        self._pairs.append((config, own, dict(vars(config))))
        nested = {name: each for name, each in vars(config).items() if isinstance(each, PreTrainedConfig)}
        vars(own).update({name: self._copy_of(each) for name, each in nested.items()})
        return own

    def follow(self) -> None:
        """Takes over what has been set on an original, as through a reference from before `enable`."""
        for original, own, agreed in self._pairs:
            fields = vars(original)
            if len(fields) != len(agreed) or not all(map(operator.is_, fields.values(), agreed.values())):
                _carry_changes(agreed, fields, vars(own))
                agreed.clear()
                agreed.update(fields)

    def restore(self) -> None:
        """Gives the model its originals back, with what has been set on the copies."""
        self.follow()
        for module, name, config in self._held:
            if vars(module).get(name) is self._copy_of(config):
                vars(module)[name] = config
        for original, own, agreed in self._pairs:
            _carry_changes(agreed, vars(own), vars(original))


def _carry_changes(before: dict[str, Any], after: dict[str, Any], target: dict[str, Any]) -> None:
    for name in before.keys() - after.keys():
        target.pop(name, None)
    for name, value in after.items():
        changed = name not in before or before[name] is not value
        if changed and name != _NAME and not isinstance(value, PreTrainedConfig):
            target[name] = value
