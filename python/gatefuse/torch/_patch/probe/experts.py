"""Plans a module with stacks of weights, by trying each role for each of them.

Its forward loops over the experts that were chosen, so no recording of it would hold twice.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gatefuse import _spec
from gatefuse._spec import Layout
from gatefuse.torch._linear.mlp import Save
from gatefuse.torch._patch.experts import Experts, Habits, Routing
from gatefuse.torch._patch.probe import compare
from gatefuse.torch._patch.probe.activations import candidates, gains_past, numbers_of
from gatefuse.torch._patch.probe.dense import UNGATED_REASON
from gatefuse.torch._patch.probe.settings import Mismatch
from gatefuse.torch._patch.probe.twin import Twin, summary
from gatefuse.torch._patch.watch import AttributePath
from gatefuse.torch._tensors import DTYPES

Maker = Callable[..., Experts]  # from its habits, and `save`

ARGUMENTS: dict[Routing, int] = {"equal": 1, "counts": 2, "index, weights": 3, "weights, index": 3}
_UNKNOWN_REASON = "on a probe, no activation, layout and routing of gatefuse gives its results"
_TOKENS = 14
_MOST_TOKENS = 2**16
_RANKS = 2, 3
_SMALL_SIZES = 72, 88, 104, 120  # unlike any limit of a clamp
# transformers' switch. Its eager forward defines the function, and these compute it in other ways.
IMPLEMENTATION = "config", "_experts_implementation"
_IMPLEMENTATIONS = "batched_mm", "grouped_mm", "auto"


def small_sizes(module: nn.Module) -> dict[int, int]:
    """A size that could be the number of experts stays, and so does a ratio of two."""
    stacks = [x for x in module.parameters() if x.ndim == 3]
    kept = max([256, *(len(x) for x in stacks)])
    small: dict[int, int] = {}
    unused = itertools.cycle(_SMALL_SIZES)
    for size in sorted({size for x in stacks for size in x.shape[1:]}):
        is_double = size % 2 == 0 and size // 2 in small
        small[size] = size if size <= kept else 2 * small[size // 2] if is_double else next(unused)
    return small


class _Numbers(TorchFunctionMode):
    """Collects those of the elementwise calls."""

    def __init__(self) -> None:
        super().__init__()
        self.found: set[float] = set()
        self.longest_slice = 256

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        y = func(*args, **(kwargs or {}))
        if func is Tensor.__getitem__:
            self.longest_slice = int(max([self.longest_slice, *numbers_of(args[1])]))
        if isinstance(y, Tensor) and y.ndim > 1 and args and isinstance(x := args[0], Tensor):  # noqa: SIM102
            if x.is_floating_point() and x.shape == y.shape and not y._is_view():
                self.found |= numbers_of((args, kwargs))
        return y


class ExpertsProbe:
    def __init__(self, twin: Twin, counts: range, save: Save, ungated: bool) -> None:
        self.twin, self.save, self.ungated = twin, save, ungated
        self.routings = [routing for routing, count in ARGUMENTS.items() if count in counts]
        self.stacks = [path for path, x in twin.tensors.items() if x.ndim == 3]
        self.biases = [path for path, x in twin.tensors.items() if x.ndim == 2]
        self.allowed: dict[AttributePath, tuple[Any, ...]] = {}
        self.routing: Routing = "equal"
        self.experts = self.hidden = self.rank = self.longest_slice = 0

    def plan(self, trusted: Sequence[str] = ()) -> dict[int, list[Experts]]:
        """By the rank of x, the route for evaluation and for training.

        If any of transformers' implementations are `trusted`, none is tried.
        """
        self._require_stacks()
        twin = self.twin
        current = getattr(getattr(twin.real, "config", None), IMPLEMENTATION[1], "eager")
        twin.overrides[IMPLEMENTATION] = "eager"
        twin.train(False)
        make = next(filter(None, map(self._identify, self._guess_inputs())))
        spec = make(Habits()).recipe.spec
        act = spec.act
        if not self.ungated and spec.layout == _spec.UNGATED:
            raise Mismatch(UNGATED_REASON)
        habits = self._habits(make)
        run = partial(make(habits).run, twin.module)
        for training in (True, False):
            twin.train(training)
            if not self._is_right(run, self._inputs()):
                raise Mismatch(f"on a probe, it computes {act} only in evaluation")
            compare.require_gradients(twin, run, self._inputs(), act)

        if self._is_right(run, self._crowd()) is False:
            raise Mismatch("it drops tokens of a crowded expert, or changes extreme weights")
        ranks = {rank for rank in _RANKS if self._is_right(run, self._inputs(rank=rank))}

        right = ["eager", None, "gatefuse", *trusted]
        for name in () if trusted else dict.fromkeys([*_IMPLEMENTATIONS, current]):
            twin.overrides[IMPLEMENTATION] = name
            if name not in right and self._is_right(run, self._inputs()):
                right.append(name)
        if current not in right:
            raise Mismatch(f"on a probe, its implementation {current!r} does not give {act}")
        self.allowed[IMPLEMENTATION] = tuple(right)
        return dict.fromkeys(ranks, [make(habits, self.save)] * 2)

    def _require_stacks(self) -> None:
        real = dict(self.twin.real.named_parameters())
        if not any(x.numel() for x in real.values()):
            raise Mismatch("its parameters are empty, as under ZeRO-3, so their roles are unknown")
        for name, x in real.items():
            if x.dtype not in (*DTYPES, torch.float64):
                raise Mismatch(f"{name} is quantized, as {x.dtype}")
        if len(self.stacks) < 2:
            raise Mismatch("its weights are not stacks of one matrix for each expert")
        for path in self.twin.tensors.keys() - {*self.stacks, *self.biases}:
            raise Mismatch(f"it also has {'.'.join(path)}")
        counts = {len(self.twin.tensors[path]) for path in self.stacks + self.biases}
        if len(counts) > 1:
            raise Mismatch(f"its parameters are for different numbers of experts, {sorted(counts)}")
        if not self.routings:
            raise Mismatch("its forward takes more than the tokens and their routing")
        (self.experts,) = counts

    def _inputs(
        self, dtype: torch.dtype = torch.float32, odd_id: int | None = None, rank: int = 0
    ) -> list[Tensor]:
        inputs = self._rows(dtype, odd_id)
        return [x.unflatten(0, (2, -1)) if x.ndim == 2 < (rank or self.rank) else x for x in inputs]

    def _rows(self, dtype: torch.dtype, odd_id: int | None) -> list[Tensor]:
        experts = self.experts
        x = torch.randn(
            _TOKENS * (experts if self.routing == "equal" else 1), self.hidden, dtype=torch.float32
        )
        x = (x * self.twin.spread(x)).to(dtype)
        if self.routing == "equal":
            return [x]
        if self.routing == "counts":
            return [x, torch.randint(experts, (_TOKENS,)).bincount(minlength=experts)]
        # Few experts, since a loop over them is slow. Some tokens name one twice.
        chosen = torch.tensor([0, experts // 2, experts - 1, min(1, experts - 1)])
        index, weights = (
            chosen[torch.randint(4, (_TOKENS, 2))],
            torch.rand(_TOKENS, 2, dtype=torch.float32) + 0.1,
        )
        if odd_id is not None:
            index[::2, 0] = odd_id
        return [x, index, weights] if self.routing == "index, weights" else [x, weights, index]

    def _crowd(self) -> list[Tensor]:
        """One expert gets more tokens than any slice takes, with tiny and with large weights."""
        inputs = self._inputs()
        if "," not in self.routing:
            return inputs
        times = min(self.longest_slice, _MOST_TOKENS) // _TOKENS + 2
        x, *routing = (torch.cat([x] * times, -2) for x in inputs)
        for each in routing:
            if each.is_floating_point():
                each[..., ::2, :] *= 1e-6
                each[..., 1::4, :] *= 1e3
            else:
                each.zero_()
        return [x, *routing]

    def _is_right(
        self, run: Any, inputs: Sequence[Tensor], setting: compare.Setting | None = None
    ) -> bool | None:
        """None if its own forward does not take them, or we leave them to it."""
        try:
            wanted = compare.seeded(self.twin.forward, *inputs)
        except Mismatch:
            raise
        except Exception:
            return None
        got = run(*inputs)
        return None if got is None else compare.agree(got, wanted, setting)

    def _guess_inputs(self) -> Iterator[set[float]]:
        """Stops at each kind that the forward takes, with the numbers that it computes with."""
        problem, ran = "", False
        sizes = dict.fromkeys(size for p in self.stacks for size in self.twin.tensors[p].shape[1:])
        for guess in itertools.product(_RANKS, self.routings, sizes):
            self.rank, self.routing, self.hidden = guess
            inputs = self._inputs()
            try:
                with _Numbers() as numbers:
                    self.twin.forward(*inputs)
            except Mismatch:
                raise
            except Exception as error:  # any forward can meet an input that it does not expect
                problem = problem or summary(error)
                continue
            ran, self.longest_slice = True, numbers.longest_slice
            yield numbers.found - set(_SMALL_SIZES)
        raise Mismatch(_UNKNOWN_REASON if ran else f"its forward failed on a probe ({problem})")

    def _arrangements(
        self,
    ) -> Iterator[tuple[list[AttributePath | None], bool, Layout | None, bool]]:
        """The paths, and whether they are transposed; the layout, and whether it is gated."""
        shapes: Mapping[AttributePath, Any] = {p: x.shape[1:] for p, x in self.twin.tensors.items()}
        slots = len(self.stacks)
        for stacks, transposed in itertools.product(
            itertools.permutations(self.stacks), (False, True)
        ):
            *first, (_, width) = (shapes[path][:: -1 if transposed else 1] for path in stacks)
            rows = first[0][0]
            if slots > 3 or any(shape != (rows, self.hidden) for shape in first):
                continue
            packed = slots == 2 and rows == 2 * width
            if rows != width and not packed:
                continue
            layouts: list[Layout | None] = ["halves", "swapped", "pairs"] if packed else [None]
            padded = [*self.biases, *[None] * (slots - len(self.biases))]
            for biases in dict.fromkeys(itertools.permutations(padded)):
                paths: list[AttributePath | None] = [*stacks, *biases]
                if slots == 2:
                    paths = [stacks[0], None, stacks[1], biases[0], None, biases[1]]
                fits = len(biases) == slots and all(
                    bias is None or shapes[bias][0] == shapes[stack][transposed]
                    for stack, bias in zip(stacks, biases, strict=True)
                )
                if fits:
                    yield from ((paths, transposed, each, packed or slots == 3) for each in layouts)

    def _identify(self, numbers: set[float]) -> Maker | None:
        self.twin.gains = gains_past(numbers)
        inputs = self._inputs()
        wanted = compare.seeded(self.twin.forward, *inputs)
        for paths, transposed, layout, gated in self._arrangements():
            for act in candidates(numbers, gated):
                has_up = paths[1] is not None
                spec = _spec.gated(act, layout, has_up) if gated else _spec.ungated(act)
                make = partial(Experts, spec, transposed, paths, self.routing)
                if compare.agree(make(Habits()).run(self.twin.module, *inputs), wanted):
                    return make
        return None

    def _habits(self, make: Maker) -> Habits:
        def is_wrong(habits: Habits, *arguments: Any) -> bool:
            return self._is_right(partial(make(habits).run, self.twin.module), *arguments) is False

        habits, experts = Habits(), self.experts
        if "," in self.routing:
            habits = Habits(wraps=is_wrong(habits, self._inputs(odd_id=-1)))
            for odd_id in (-1, -2, experts, experts + 1, 2 * experts):
                if is_wrong(habits, self._inputs(odd_id=odd_id)):
                    raise Mismatch(
                        f"it has {experts} experts, but the id {odd_id} adds something too"
                    )

        results: Any = "x", "computed", "promoted"
        choices = [
            Habits(habits.wraps, *each) for each in itertools.product((True, False), results)
        ]
        for setting in compare.settings():
            if setting.down == setting.weights:
                with compare.applied(self.twin, setting, None):
                    inputs = self._inputs(setting.x)
                    # Routers give their weights in float32, or in the tokens' dtype.
                    alike = [x.to(setting.x) if x.is_floating_point() else x for x in inputs]
                    for each in (inputs, alike):
                        choices = [c for c in choices if not is_wrong(c, each, setting)]
                if not choices:
                    raise Mismatch(f"{setting}, its forward does something else")
        return choices[0]
