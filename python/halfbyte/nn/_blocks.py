"""Runs a model up to one of its repeated blocks, without computing the earlier ones again."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch


class _Reached(BaseException):
    """Ends a forward pass. A model's own handlers let it through."""


class Blocks:
    """A list of blocks, and for each batch what the latest finished one gave."""

    def __init__(self, path: str, blocks: torch.nn.ModuleList):
        self.prefix = f"{path}." if path else ""
        self.blocks = blocks
        # Whether a block needs nothing of the earlier ones but the last one's output.
        self.is_chain = True
        self._outputs: dict[int, tuple[int, Any]] = {}

    @classmethod
    def find(cls, model: torch.nn.Module, run: Callable[[], None]) -> "Blocks | None":
        """The list with the most weights, if `run` calls each of its blocks once and in order."""
        lists = [pair for pair in model.named_modules() if isinstance(pair[1], torch.nn.ModuleList)]
        if not lists:
            return None
        found = cls(*max(lists, key=lambda pair: sum(map(torch.numel, pair[1].parameters()))))
        expected = found._trace(run)
        if [index for index, _ in expected] != list(range(len(found.blocks))) or len(expected) < 2:
            return None
        last = len(expected) - 1
        found._outputs[0] = expected[last - 1]
        try:
            with found.up_to(last, batch=0):
                outputs = found._trace(run)
            torch.testing.assert_close(outputs[-1][1], expected[last][1], rtol=0, atol=0)
        except Exception:
            # It reads an earlier block's cache, for example.
            found.is_chain = False
        found._outputs.clear()
        return found

    def unstarted(self) -> "Blocks":
        """The same list, for passes that share no outputs with this one's."""
        other = copy.copy(self)
        other._outputs = {}
        return other

    def index_of(self, path: str) -> int | None:
        """The block that holds a parameter."""
        is_inside = path.startswith(self.prefix)
        return int(path.removeprefix(self.prefix).partition(".")[0]) if is_inside else None

    @contextlib.contextmanager
    def up_to(self, index: int, batch: int) -> Iterator[list[Any]]:
        """A forward pass on that batch ends after block `index`, and leaves its output in the list.
        The blocks before it must be final."""
        reached: list[Any] = []
        known, output = self._outputs.get(batch, (-1, None))

        def keep(_block: Any, _inputs: Any, output: Any) -> None:
            self._outputs[batch] = (index - 1, copy.deepcopy(output))

        def stop(_block: Any, _inputs: Any, output: Any) -> None:
            reached.append(output)
            raise _Reached

        with contextlib.ExitStack() as stack:
            for block in self.blocks[: known + 1]:
                stack.enter_context(_replaced(block, lambda *_, **__: copy.deepcopy(output)))
            if self.is_chain and known < index - 1:
                stack.enter_context(self.blocks[index - 1].register_forward_hook(keep))
            stack.enter_context(self.blocks[index].register_forward_hook(stop))
            stack.enter_context(contextlib.suppress(_Reached))
            yield reached

    def _trace(self, run: Callable[[], None]) -> list[tuple[int, Any]]:
        """The index of each block that `run` calls, with the outputs of the last two."""
        calls: list[tuple[int, Any]] = []
        with contextlib.ExitStack() as stack:
            for index, block in enumerate(self.blocks):

                def note(_block: Any, _inputs: Any, output: Any, index: int = index) -> None:
                    is_kept = index >= len(self.blocks) - 2
                    calls.append((index, copy.deepcopy(output) if is_kept else None))

                stack.enter_context(block.register_forward_hook(note, prepend=True))
            stack.enter_context(contextlib.suppress(_Reached))
            run()
        return calls


@contextlib.contextmanager
def _replaced(block: torch.nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    # accelerate gives modules a `forward` of their own.
    attributes = vars(block)
    previous = attributes.get("forward")
    attributes["forward"] = forward
    try:
        yield
    finally:
        del attributes["forward"]
        if previous is not None:
            attributes["forward"] = previous
