"""Plans a module whose projections are children: record it, find the MLP, and check the result."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from gatefuse._spec import UNGATED
from gatefuse.torch._linear.mlp import Save
from gatefuse.torch._patch.dense import Dense
from gatefuse.torch._patch.probe import compare, region
from gatefuse.torch._patch.probe.activations import gains_past, numbers_of
from gatefuse.torch._patch.probe.settings import Mismatch
from gatefuse.torch._patch.probe.structure import Matrix
from gatefuse.torch._patch.probe.trace import Trace
from gatefuse.torch._patch.probe.twin import Twin, summary
from gatefuse.torch._patch.program import Program
from gatefuse.torch._patch.watch import AttributePath

Shape = tuple[int, ...]

UNGATED_REASON = "it is ungated, and patch takes those only with ungated=True"
_UNKNOWN_REASON = "on a probe, it computes something that no gatefuse activation does"
_RANKS = 3, 2, 4, 5, 1, 6
_WIDTH = 24  # of the input of a module without weights


def _shapes(size: int, rank: int, channels_first: bool, sides: Shape = (2, 7, 3)) -> Shape:
    """With enough rows for every gain."""
    rows = (sides[0] * sides[1],) if rank == 2 else (*sides, 1, 2)[: rank - 1]
    return (*rows[:1], size, *rows[1:]) if channels_first else (*rows, size)


class DenseProbe:
    def __init__(
        self,
        twin: Twin,
        matrices: Mapping[nn.Module, Matrix],
        count: int,
        save: Save,
        ungated: bool,
    ) -> None:
        self.twin, self.matrices, self.count = twin, matrices, count
        self.save, self.ungated = save, ungated
        self.sizes: Sequence[int] = ()  # of each input
        self.rank, self.channels_first = 0, False

    def plan(self) -> dict[int, list[Program]]:
        """By the rank of the inputs, a program for evaluation and one for training."""
        for path, tensor in self.twin.tensors.items():
            tensor.requires_grad_(tensor.requires_grad or path[-1] in ("first", "second"))
        self._find_inputs()
        routes = self._plan_rank()
        for rank in _RANKS[:3]:
            if rank not in routes:
                self.rank = rank
                with suppress(Exception):  # its own forward serves this rank then
                    routes = self._plan_rank() | routes
        return routes

    def _plan_rank(self) -> dict[int, list[Program]]:
        programs, ranks = [], set(_RANKS)
        for training in (False, True):
            self.twin.train(training)
            program, steps, down = self._record()
            ranks &= self._check(program, steps, down)
            programs.append(program)
        return dict.fromkeys(ranks, programs)

    def _inputs(self, dtype: torch.dtype, rank: int = 0, **options: Any) -> list[Tensor]:
        shapes = [
            _shapes(size, rank or self.rank, self.channels_first, **options) for size in self.sizes
        ]
        inputs = [torch.randn(shape, dtype=torch.float32) for shape in shapes]
        # Where no projection spreads the gates, the inputs must.
        spread = (lambda _: 1) if self.twin.projections else self.twin.spread
        return [(x * spread(x)).to(dtype) for x in inputs]

    def _guesses(self) -> Iterator[tuple[Sequence[int], int, bool]]:
        matrices = self.matrices.values()
        sizes = list(dict.fromkeys(each.inputs for each in matrices)) or [_WIDTH]
        has_convolution = any(each.kind is None for each in matrices)
        for rank in _RANKS[:4]:
            for channels_first in (False, True)[: 1 + has_convolution]:
                for chosen in itertools.product(sizes[:3], repeat=self.count):
                    yield chosen, rank, channels_first

    def _find_inputs(self) -> None:
        problem = ""
        self.twin.train(False)
        for guess in self._guesses():
            self.sizes, self.rank, self.channels_first = guess
            try:
                trace = Trace(self.twin, self._inputs(torch.float32))
            except Mismatch:
                raise
            except Exception as error:  # any forward can meet an input that it does not expect
                problem = problem or summary(error)
                continue
            numbers = numbers_of([(node.args, node.kwargs) for node in trace.graph.nodes])
            self.twin.gains = gains_past(numbers)
            return
        raise Mismatch(f"its forward failed on a probe ({problem})")

    def _record(self) -> tuple[Program, list[Any], AttributePath | None]:
        """In float64, which tells a dtype that the forward reads from one that it names."""
        trace = None
        self.twin.cast(torch.float64)
        with suppress(RuntimeError):  # as after x.float()
            trace = Trace(self.twin, self._inputs(torch.float64))
        self.twin.cast(torch.float32)
        trace = trace or Trace(self.twin, self._inputs(torch.float32))
        if (found := region.find(trace)) is None:
            raise Mismatch(_UNKNOWN_REASON)
        (where, spec), steps = found, trace.steps()
        roles = region.roles(trace, where)
        if spec.layout == UNGATED and self.matrices and not roles.first:
            raise Mismatch(_UNKNOWN_REASON)
        if spec.layout == UNGATED and not self.ungated:
            raise Mismatch(UNGATED_REASON)

        nodes = list(trace.graph.nodes)
        up_first = len(roles.first) == 2 and nodes.index(roles.first[0]) > nodes.index(
            roles.first[1]
        )
        down = None if roles.down is None else roles.down.meta["leaf"]
        fused = region.replace(trace, where, roles)
        if any(node.meta.get("no_grad") for node in trace.graph.nodes):
            raise Mismatch("a part of its forward has a gradient of its own making")

        real = self.twin.real
        first = (
            self.matrices[real.get_submodule(".".join(fused[0]))] if fused else Matrix(0, 0, None)
        )
        save = self.save
        dense = Dense(
            spec, save if roles.is_whole else "preact", first.kind or nn.Linear, first.transposed
        )
        dense.up_first = up_first
        program = Program(
            function=type(GraphModule(nn.Module(), trace.graph)).forward,
            dense=dense,
            fused=fused,
            has_down=down is not None,
            obstacle=_obstacle(roles),
            save="preact" if roles.is_whole else save,
            needs_rows="needs_rows" in trace.module.meta,
        )
        return program, steps, down

    def _check(self, program: Program, steps: list[Any], down: AttributePath | None) -> set[int]:
        twin, name = self.twin, program.dense.spec.act
        # Whatever `save` is, the projections' stand-ins are not plain.
        dense = Dense(program.dense.spec)
        dense.up_first = program.dense.up_first
        run = partial(program.function, None, twin.module, dense)

        def is_right(
            inputs: list[Tensor], setting: compare.Setting | None = None, grad: bool = True
        ) -> bool | None:
            """None if its own forward does not take them."""
            try:
                trace = compare.seeded(Trace, twin, inputs, grad)
            except Mismatch:
                return False
            except Exception:
                return None
            try:
                got = compare.seeded(run, *inputs)
            except Exception:
                return False
            return trace.steps() == steps and compare.agree(got, trace.result, setting)

        full = torch.float32
        if not is_right(self._inputs(full)):
            raise Mismatch("on a probe, a recording of its forward gives other results")
        for sides in ((3, 5, 2), (1, 1, 1)):
            if is_right(self._inputs(full, sides=sides)) is False:
                raise Mismatch("its forward depends on the size of its input")
        if is_right(self._inputs(full), grad=False) is False:
            raise Mismatch("under no_grad, its forward does something else")
        with compare.gpu_autocast():
            if is_right(self._inputs(full)) is False:
                raise Mismatch("under autocast, its forward does something else")
        if is_right([x * torch.nan for x in self._inputs(full)]) is False:
            raise Mismatch(f"on a probe, it has the results of {name} but treats NaN otherwise")
        compare.require_gradients(twin, run, self._inputs(full), name)
        for setting in compare.settings():
            with compare.applied(twin, setting, down):
                inputs = self._inputs(setting.x)
                if is_right(inputs, setting) is False and setting.down != setting.weights:
                    dense.casts = program.dense.casts = True
                if is_right(inputs, setting) is False:
                    raise Mismatch(f"{setting}, its forward does something else")
        return {rank for rank in _RANKS if is_right(self._inputs(full, rank))}


def _obstacle(roles: region.Roles) -> str:
    if not roles.first:
        return "the activation does not come straight after a linear projection"
    if roles.down is None:
        return "no linear projection follows in this module"
    return "" if roles.is_whole else "dropout, a norm or a factor lies between the GEMMs"
