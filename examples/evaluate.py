"""Evaluates a model with EleutherAI's lm-eval, on halfbyte's own decoder. Needs lm-eval.

python examples/evaluate.py HuggingFaceTB/SmolLM2-135M-Instruct arc_easy gsm8k --limit 50
"""

import argparse
import itertools
from typing import Any

from lm_eval import simple_evaluate
from lm_eval.api.model import LM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.tasks import TaskManager
from lm_eval.utils import make_table

import halfbyte


class HalfbyteLM(LM):  # type: ignore[misc]
    """Text beyond the model's context is refused, and not cut."""

    def __init__(self, engine: halfbyte.Engine) -> None:
        super().__init__()
        self.engine = engine

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        pairs = [request.args for request in requests]
        # Neighbours read what their prompts share only once.
        ordered = sorted(set(pairs))
        scores = self.engine.score([pair[0] for pair in ordered], [pair[1] for pair in ordered])
        by_pair = dict(zip(ordered, scores, strict=True))
        return [(float(by_pair[pair]), by_pair[pair].is_greedy) for pair in pairs]

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        return list(map(float, self.engine.score("", [request.args[0] for request in requests])))

    def generate_until(self, requests: list[Any]) -> list[str]:
        answers: list[str] = []
        for settings, alike in itertools.groupby(requests, lambda request: request.args[1]):
            options = normalize_gen_kwargs(settings)
            options["stop"] = options.pop("until")
            options["max_tokens"] = options.pop("max_gen_toks")
            if not options.pop("do_sample"):
                options |= {"temperature": 0, "top_k": None, "top_p": None, "min_p": None}
            if options.pop("num_beams", 1) != 1:
                raise ValueError("halfbyte has no beam search; set num_beams to 1 in the task")
            prompts: list[str] = [request.args[0] for request in alike]
            answers += map(str, self.engine.generate(prompts, **options))
        return answers


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("tasks", nargs="+")
    parser.add_argument("--format", help="by default nvfp4, or that of a quantized model")
    parser.add_argument("--kv", type=int, default=16, help="the cache's bits")
    parser.add_argument("--limit", type=int, help="the most examples of each task")
    parser.add_argument("--include-path", help="a folder with tasks of your own")
    arguments = parser.parse_args()
    model = HalfbyteLM(halfbyte.Engine(arguments.model, arguments.format, arguments.kv))
    manager = TaskManager(include_path=arguments.include_path)
    results = simple_evaluate(
        model, tasks=arguments.tasks, limit=arguments.limit, task_manager=manager
    )
    print(make_table(results))


if __name__ == "__main__":
    main()
