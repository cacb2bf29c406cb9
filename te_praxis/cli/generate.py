"""Print a prompt and its continuation, from a job's newest checkpoint.

Decoding is greedy unless told otherwise. For a job with no tokenizer, the prompt and the result
are token ids with spaces between them.
"""

import argparse
import os
from pathlib import Path

from te_praxis.cli import _arguments
from te_praxis.cli._arguments import positive
from te_praxis.job import console


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--job_log_dir", type=_arguments.job_folder, required=True, metavar="DIR")
    add("--prompt", required=True, metavar="TEXT")
    add("--max_tokens", type=positive, default=64, metavar="N")
    add("--temperature", type=float, default=0.0, help="above 0, sample")
    add("--top_k", type=positive, default=0, metavar="K")
    add("--top_p", type=float, metavar="P")
    add("--beams", type=positive, default=1, metavar="N", help="above 1, search")
    add("--seed", type=int, default=0)
    add("--tokenizer", help="in place of the job's own")
    add("--stock", action="store_true", help="use the stock layers")


def _as_ids(prompt: str) -> list[int]:
    if not prompt.split() or not all(word.isdecimal() for word in prompt.split()):
        raise ValueError(
            "This job has no tokenizer. Pass --tokenizer, or a prompt of token ids: '5 6 7'."
        )
    return [int(word) for word in prompt.split()]


def run(arguments: argparse.Namespace) -> None:
    folder = arguments.job_log_dir
    record = folder.require()
    with console.logging_to(Path(os.devnull)):
        from te_praxis.data import tokenizers
        from te_praxis.job import experiment, generation, weights

        decoding = generation.Decoding(
            *(
                getattr(arguments, n)
                for n in ("max_tokens", "temperature", "top_k", "top_p", "beams", "seed")
            )
        )
        name = arguments.tokenizer or (record.tokenizer and folder.tokenizer_name())
        tokenizer = tokenizers.load(name) if name else None
        prompt = (
            tokenizer.encode_prompt(arguments.prompt) if tokenizer else _as_ids(arguments.prompt)
        )
        model = weights.Model.of(folder, record.recipe, None if arguments.stock else {})
        if max(prompt) >= (vocabulary := experiment.vocab_size(model.experiment.task())):
            raise ValueError(
                f"The prompt has the token {max(prompt)}, "
                f"but the model's vocabulary is {vocabulary}."
            )
        ends = (
            {"start": tokenizer.start, "end": tokenizer.end}
            if tokenizer
            else {"start": 0, "end": -1}
        )
        new = generation.continuation(
            model.task.model, model.read(folder), prompt, decoding, **ends
        )
    print(tokenizer.decode(prompt + new) if tokenizer else " ".join(map(str, prompt + new)))
