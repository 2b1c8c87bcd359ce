"""The modules that are watched, and which of them are decoder stacks."""

import weakref
from collections.abc import Callable

from torch import nn

from ...adapters.registry import library_of
from ...base.identity import ByIdentity
from ...capture.model import anatomy
from ...capture.model.inputs import Call
from ...capture.model.model import Model


class KnownModels:
    def __init__(self, on_new: Callable[[Model, nn.Module], None]) -> None:
        self.watched: ByIdentity[bool] = ByIdentity()
        self._on_new = on_new
        self._models: ByIdentity[Model | bool] = ByIdentity()
        self._stacks: ByIdentity[list[weakref.ref[nn.Module]]] = ByIdentity()

    def of(self, module: nn.Module, owner: nn.Module, layers: anatomy.Named | None = None) -> Model | None:
        """None unless the module is a decoder stack, as it is taken to be if its `layers` are given."""
        known = self._models.get(module)
        if known is False or (isinstance(known, Model) and known.is_current()):
            return known or None
        library = library_of(module)
        if isinstance(known, Model) and known.has_named_layers:
            layers = [(info.name, layer) for info, layer in zip(known.info.layers, known.layers, strict=False)]
        if not layers and not (anatomy.is_stack(module) and library.is_decoder(module, anatomy.generates(owner))):
            self._models[module] = False
            return None
        self._models[module] = model = Model(module, owner, layers or anatomy.find_layers(module), library)
        model.has_named_layers = bool(layers)
        self._on_new(model, module)
        return model

    def first_in(self, module: nn.Module) -> Model:
        stacks = (part for _, part in anatomy.parts_of(module) if part in self.watched)
        return next(filter(None, (self.of(part, module) for part in stacks)))

    def stacks_in(self, module: nn.Module, calls: tuple[Call, ...]) -> list[nn.Module]:
        if (known := self._stacks.get(module)) is None:
            owner = next((each.module for each in calls if anatomy.generates(each.module)), module)
            parts = [part for _, part in anatomy.parts_of(module) if part in self.watched]
            self._stacks[module] = known = [weakref.ref(part) for part in parts if self.of(part, owner)]
        return [stack for each in known if (stack := each()) is not None]

    def forget(self) -> None:
        for model in self._models.values():
            if isinstance(model, Model):
                model.forget()

    def remove_hooks(self) -> None:
        for model in self._models.values():
            if isinstance(model, Model):
                model.probes.remove_hooks()
