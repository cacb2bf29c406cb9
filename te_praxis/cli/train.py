"""Train with Paxml, on the fused layers.

With no flags, a small Llama learns from Python's own library. Run it again to resume. Without
--exp, a folder that already holds a job goes on with that job's experiment and data.

paxml.main's flags work too. --fdl.PATH=VALUE overrides the config: --fdl.NUM_LAYERS=2, or
--fdl.attention.atten_logit_cap=30.
"""

import argparse
import contextlib
import traceback
from pathlib import Path

from te_praxis.cli import _arguments
from te_praxis.cli._arguments import DEFAULT_EXPERIMENT, positive
from te_praxis.job import cluster, console
from te_praxis.job.folder import JobFolder, Recipe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _arguments.add_experiment(parser)
    add = parser.add_argument
    add("--job_log_dir", type=_arguments.job_folder, metavar="DIR", help="for results (runs/Class)")
    add("--steps", type=positive, metavar="N", help="the step to end at")
    add("--checkpoint_every", type=positive, metavar="N")
    add("--allow_model_change", action="store_true", help="resume although the model differs")

    data = parser.add_argument_group("data, in place of the experiment's own")
    data.add_argument(
        "--data", nargs="+", action="extend", metavar="PATH", help="files, folders or globs"
    )
    _arguments.add_text(data)
    data.add_argument("--held_out", type=float, metavar="SHARE", help="kept for evaluation (0.01)")

    hosts = parser.add_argument_group("several hosts, unless srun or mpirun started this one")
    hosts.add_argument("--server_addr", "--coordinator", metavar="HOST:PORT", help="of rank 0")
    hosts.add_argument("--num_hosts", type=positive, metavar="N")
    hosts.add_argument("--host_idx", "--rank", type=int, metavar="RANK")
    hosts.add_argument("--coordinator_timeout", type=positive, default=300, metavar="SECONDS")


def run(arguments: argparse.Namespace) -> int:
    options = _arguments.options(arguments)
    recipe, paxml_flags = _arguments.recipe(arguments)
    hosts = cluster.detect(arguments.server_addr, arguments.num_hosts, arguments.host_idx)
    name = recipe.exp or ("fiddle" if recipe.fiddle_flags else DEFAULT_EXPERIMENT)
    folder = arguments.job_log_dir or JobFolder(Path("runs", name.rpartition(".")[2]))
    intervals = {
        "num_train_steps": arguments.steps,
        "save_interval_steps": arguments.checkpoint_every,
    }
    overrides = [f"train.{field}={value}" for field, value in intervals.items() if value]

    # Evaluation and decoding run beside the job whose checkpoints they read.
    mode = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    mode.add_argument("--mode", default="train")
    trains = mode.parse_known_args(paxml_flags)[0].mode == "train"
    log = folder.log(hosts.rank)
    with (
        folder.locked(hosts.rank) if trains else contextlib.nullcontext(),
        console.logging_to(log) as terminal,
    ):
        stored = folder.read()
        recipe = recipe.on_top_of(stored.recipe if stored else Recipe(DEFAULT_EXPERIMENT))
        if hosts.rank:
            terminal.mute()
        terminal.say(f"Starting Paxml. Its log is {log}.")
        try:
            from te_praxis.job import trainer

            job = trainer.Job(
                folder,
                recipe,
                options,
                overrides,
                paxml_flags,
                hosts,
                arguments.coordinator_timeout,
                arguments.allow_model_change,
            )
            return trainer.run(job, terminal)
        except Exception as error:
            with contextlib.suppress(OSError):
                traceback.print_exc()
            error.add_note(f"The traceback is in {log}.")
            raise
