import os
import random

import pytest

from tests.jobs import runner


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    os.environ["TEST_COMPILATION_CACHE"] = str(tmp_path_factory.mktemp("xla"))


@pytest.fixture(scope="session")
def text_job(tmp_path_factory):
    """The arguments of a small job on text, without its folder."""
    corpus, rng = tmp_path_factory.mktemp("corpus") / "words.jsonl", random.Random(0)
    documents = (
        " ".join(rng.choices(["red", "green", "blue", "and"], k=rng.randint(1, 30)))
        for _ in range(60)
    )
    corpus.write_text("".join(f'{{"text": "{text}"}}\n' for text in documents))
    return [
        "train",
        f"--data={corpus}",
        *runner.SMALL,
        "--steps=60",
        "--checkpoint_every=10",
        "--held_out=0",
    ]


@pytest.fixture(scope="session")
def finished(text_job, tmp_path_factory):
    """That job's folder, after nearly two undisturbed epochs. Copy it before changing it."""
    folder = tmp_path_factory.mktemp("finished")
    runner.run(*text_job, f"--job_log_dir={folder}")
    return folder
