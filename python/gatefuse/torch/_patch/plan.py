"""Decides on each call whether gatefuse or the module's own forward runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn, strided
from torch.autograd import forward_ad

from gatefuse.torch._dispatch import without_default_device
from gatefuse.torch._patch.cards import is_usable
from gatefuse.torch._patch.experts import Experts
from gatefuse.torch._patch.program import Program
from gatefuse.torch._patch.refusal import RefusedCall
from gatefuse.torch._patch.watch import Watch
from gatefuse.torch._tensors import DTYPES

# By name, since some take long to import. Any other subclass has a meaning of its own.
_SUBCLASSES = "Parameter", "FakeTensor", "FunctionalTensor", "DTensor", "AsyncCollectiveTensor"


@dataclass(eq=False)
class Plan:
    watch: Watch
    routes: Mapping[int, Sequence[Program | Experts]]  # by x's rank, and then by `training`
    names: tuple[str, ...]  # of the arguments that the forward requires
    defaults: dict[str, Any]  # of the others, in their order

    def programs(self) -> Sequence[Program | Experts]:
        """Those of one rank, which stand for all."""
        return next(iter(self.routes.values()))

    def run(self, module: nn.Module, inputs: Sequence[Any], keywords: dict[str, Any]) -> Any:
        """None if the module's own forward has to run."""
        if keywords or len(inputs) != len(self.names):
            inputs = self._required(inputs, keywords)
            if not inputs:
                return None
        try:
            route = self._route(module, inputs)
        except (TypeError, ValueError):  # a setting has become something that cannot be compared
            return None
        try:
            return None if route is None else route.run(module, *inputs)
        except RefusedCall:
            return None

    @without_default_device
    def _route(self, module: nn.Module, inputs: Sequence[Any]) -> Program | Experts | None:
        for x in inputs:
            if (
                (type(x) is not Tensor and type(x).__name__ not in _SUBCLASSES)
                or x.layout is not strided
                or x.is_nested
                or not (x.is_cuda or x.is_cpu or x.is_meta)
            ):
                return None
        x = inputs[0]
        if x.dtype not in DTYPES or x.ndim not in self.routes or forward_ad._current_level >= 0:
            return None
        if x.is_cuda and not is_usable(x.get_device()):
            return None
        return (
            self.routes[x.ndim][1 if module.training else 0] if self.watch.holds(module) else None
        )

    def _required(self, inputs: Sequence[Any], keywords: dict[str, Any]) -> list[Tensor]:
        """Empty unless every other argument has its default."""
        names = [*self.names, *self.defaults]
        given = dict(zip(names, inputs, strict=False)) | keywords
        if len(given) != len(inputs) + len(keywords):
            return []
        for name in names:
            if name in self.names and name not in given:
                return []
        for name, value in given.items():
            if name not in self.names and not (
                name in self.defaults and value is self.defaults[name]
            ):
                return []
        return [given[name] for name in self.names]
