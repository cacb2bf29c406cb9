"""Jobs and corpora in S3 and GCS, against emulators on loopback."""

import functools
import gzip
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import uuid

import numpy as np
import pyarrow.parquet
import pytest
import safetensors.numpy
from praxis import base_hyperparams, pax_fiddle

from te_praxis import cli, storage
from te_praxis.data.errors import DataError
from te_praxis.data.pax_input import TextInput
from te_praxis.job.folder import integrity, ownership
from te_praxis.job.folder.job_folder import JobFolder, NameTaken
from te_praxis.storage import locks, store_leases, stores
from tests.helpers import runner
from tests.helpers import stores as emulators

SLOW_GS = pytest.mark.parametrize(
    "server", ["s3", pytest.param("gs", marks=pytest.mark.slow)], indirect=True
)


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """Both emulators. This process, and those that it starts, can reach no other store."""
    with (
        emulators.serving("s3") as s3,
        emulators.serving("gs") as gs,
        pytest.MonkeyPatch.context() as patch,
    ):
        # TensorStore's may still name an emulator that this process has used before.
        prefixes = "AWS_", "GOOGLE_", "TENSORSTORE_GCS_"
        for name in [name for name in os.environ if name.startswith(prefixes)]:
            patch.delenv(name)
        patch.setenv("TMPDIR", str(tmp_path_factory.mktemp("mirrors")))  # a kill leaves one behind
        for server in (gs, s3):
            for name, value in emulators.environment(server.scheme, server.address).items():
                patch.setenv(name, value)
        yield {"s3": s3, "gs": gs}
    stores._filesystem.cache_clear()


@pytest.fixture(params=["s3", "gs"])
def server(servers, request):
    yield servers[request.param]
    servers[request.param].behave()


@pytest.fixture
def root(server):
    return stores.path(f"{server.url}/{uuid.uuid4().hex}")


def use(environment):
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None


def start(*argv):
    """The runner's server may be older than the emulators, so it is given their addresses."""
    return runner.start(*argv, before=functools.partial(use, dict(os.environ)))


def run(*argv, status=0):
    return start(*argv).wait(status)


def results(*argv):
    """A command's lines of JSON, without the progress that it shows when it is slow."""
    return [line for line in run(*argv).splitlines() if line.startswith("{")]


def losses(job):
    lines = map(json.loads, (job / "metrics.jsonl").read_bytes().splitlines())
    return [(line["step"], line["loss"]) for line in lines]


def summary(capsys, *paths):
    assert cli.main(["data", *map(str, paths)]) == 0
    return json.loads(capsys.readouterr().out)


def text_input(path, **fields):
    fields = {"length": 64, "batch_size": 4, "num_infeed_hosts": 2, "infeed_host_index": 1} | fields
    config = pax_fiddle.Config(TextInput, paths=[str(path)], is_training=True, **fields)
    return base_hyperparams.instantiate(config)


@pytest.fixture
def corpus(tmp_path):
    (folder := tmp_path / "corpus/more").mkdir(parents=True)
    texts = [f"document {number} " * 9 for number in range(100)]
    lines = "".join(json.dumps({"text": text}) + "\n" for text in texts)
    (folder.parent / "a.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    (folder.parent / "README.md").write_text("Not data.")
    (folder.parent / "empty.txt").write_text("")
    pyarrow.parquet.write_table(pyarrow.table({"text": texts[::-1]}), folder / "b.parquet")
    np.save(folder / "c.npy", np.array([1, 2, 255, 3, 255]))
    return folder.parent


def test_files_folders_and_globs_give_the_tokens_of_a_local_copy(root, corpus, capsys):
    storage.copy_files(corpus, storage.sizes(corpus), root)
    for name in ("", "a.jsonl.gz", "more/*", "**/*.parquet"):
        assert summary(capsys, f"{root}/{name}") == summary(capsys, f"{corpus}/{name}")
    (root / "bad.jsonl").write_bytes(b'{"text": "a"}\n{"words": "b"}\n')
    assert cli.main(["data", f"{root}/bad.jsonl"]) == 1
    assert f"{root}/bad.jsonl, line 2: there is no field" in capsys.readouterr().err


def test_a_prepared_corpus_is_read_in_ranges_and_checked(root, corpus, tmp_path, monkeypatch):
    for out in (root, tmp_path / "local"):
        assert cli.main(["prepare", str(corpus), f"--out={out}", "--workers=1"]) == 0
    remote, local = text_input(f"{root}:2"), text_input(tmp_path / "local")
    for name in ("read_bytes", "open"):
        monkeypatch.setattr(stores.StorePath, name, None)
    for _ in range(5):
        np.testing.assert_equal(dict(remote.get_next()), dict(local.get_next()))
    monkeypatch.undo()

    shard = next(root.glob("shards/*.tokens"))
    shard.write_bytes(shard.read_bytes()[::-1])
    with pytest.raises(DataError, match=f"{shard} is missing, truncated or damaged"):
        text_input(root)


def test_a_missing_bucket_is_named_before_any_work(server, capsys):
    job = f"{server.scheme}://absent/job"
    for flags in ([f"--job_log_dir={job}"], [f"--from={job}", f"--job_log_dir={server.url}/new"]):
        assert cli.main(["train", *flags]) == 1
        assert "cannot be used: there is no bucket absent." in capsys.readouterr().err
    assert not stores.path(f"{server.url}/new").exists()
    assert cli.main(["data", f"{job}/*.jsonl"]) == 1
    assert "cannot be used: there is no bucket absent." in capsys.readouterr().err


def test_missing_credentials_are_named_before_any_work(server):
    """Without credentials, neither library gets as far as a request."""
    secrets = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "STORAGE_EMULATOR_HOST")
    environment = {name: value for name, value in os.environ.items() if name not in secrets}
    environment["FSSPEC_GS_ENDPOINT_URL"] = f"http://{server.address}"
    command = [sys.executable, "-m", "te_praxis.cli", "train", f"--job_log_dir={server.url}/job"]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (ended.returncode, ended.stdout) == (1, "")
    assert ended.stderr.startswith("te-praxis: error:") and "credentials. " in ended.stderr


def test_a_failed_request_does_not_read_as_a_missing_file(root, monkeypatch):
    (root / "checkpoints/checkpoint_00000001/commit_success.txt").write_bytes(b"")
    assert list(JobFolder(root).finished_checkpoints()) == [1]

    def fail(*_, **__):
        raise ConnectionError("the server is down")

    monkeypatch.setattr(stores._filesystem(root.parts[0][:-1], emulators.BUCKET), "info", fail)
    with pytest.raises(OSError, match="the server is down"):
        JobFolder(root).finished_checkpoints()


def test_only_a_save_that_was_cut_short_is_deleted(root):
    kept = ["checkpoint_00000002/state/a", "best_9/weights", "notes.txt"]
    for name in [*kept, "checkpoint_00000003/state/a"]:
        (root / "checkpoints" / name).write_bytes(b"1")
    integrity.seal(root / "checkpoints/checkpoint_00000002")  # as import-hf leaves one
    with pytest.raises(NameTaken, match="checkpoint_00000003"):  # no job has run here
        ownership.check(JobFolder(root), 0, "train")
    integrity.settle_in_store(JobFolder(root))
    names = ("commit_success.txt", "state/commit_success.txt", "te_praxis_manifest.json")
    added = [f"checkpoint_00000002/{name}" for name in names]
    assert set(storage.sizes(root / "checkpoints")) == {*kept, *added}


def test_a_lease_is_held_while_renewed_and_taken_once_silent(root, monkeypatch):
    monkeypatch.setattr(store_leases, "_RENEWAL_SECONDS", 0.1)
    monkeypatch.setattr(store_leases, "_POLL_SECONDS", 0.1)
    with locks.lease(root, queue=False), pytest.raises(locks.Held), locks.lease(root, queue=False):
        pass
    assert not root.exists()

    frozen, lost = store_leases.Lease(root, 1), threading.Event()
    assert frozen.acquire(queue=False, on_wait=pytest.fail)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.5)
    began = time.monotonic()
    with locks.lease(root, queue=False):
        assert time.monotonic() - began > 0.5
        with frozen.kept(lambda _: lost.set()):
            assert lost.wait(10)
        assert root.exists()


def test_of_two_that_create_an_object_one_fails(root):
    path = root / "once"
    path.create(b"first")
    with pytest.raises(FileExistsError):
        path.create(b"second")
    assert path.read_bytes() == b"first"


@SLOW_GS
def test_a_job_is_killed_in_a_save_and_resumes(server, root, text_job, finished):
    _, data, *flags = text_job
    (root / "words.jsonl").write_bytes(stores.path(data.removeprefix("--data=")).read_bytes())
    job = root / "job"
    command = ["train", f"--job_log_dir={job}", f"--data={root}/words.jsonl", *flags, "--steps=20"]
    (root / "job/checkpoints/best_9/weights").write_bytes(b"mine")
    hold = "checkpoint_00000020/state/mdl_vars"
    _, held = server.behave(hold=hold)
    killed = start(*command)
    killed.await_until(lambda: time.sleep(0.2) or server.behave(hold=hold)[1] > held)
    assert "Another job is already running" in run(*command, status=1)
    killed.process.kill()
    killed.wait(-signal.SIGKILL)
    assert list(JobFolder(job).begun_checkpoints()) == [0, 10, 20]
    assert list(JobFolder(job).finished_checkpoints()) == [0, 10]
    assert losses(job) == runner.losses(finished)[:20]

    server.behave()
    assert "Resuming from step 10" in run(*command)
    assert losses(job) == runner.losses(finished)[:20]
    assert integrity.damage(JobFolder(job).checkpoint(20)) is None
    assert (job / "train.log").read_bytes().count(b"Rank 0 of 1") == 2
    assert len(list(job.glob("summaries/train/events*"))) == 2
    assert (root / "job/checkpoints/best_9/weights").exists()


@pytest.mark.slow
def test_old_checkpoints_are_deleted_and_milestones_stay(root, text_job):
    flags = [
        "--steps=12",
        "--checkpoint_every=2",
        "--keep_every=4",
        "--fdl.train.save_max_to_keep=1",
    ]
    run(*text_job, f"--job_log_dir={root}", *flags)
    assert list(JobFolder(root).begun_checkpoints()) == [0, 4, 8, 12]
    assert integrity.damage(JobFolder(root).checkpoint(4)) is None


@pytest.mark.slow
def test_a_job_in_a_store_is_branched_evaluated_and_exported(root, text_job, finished, tmp_path):
    job, data = root / "job", text_job[1]
    branch = ["train", "--steps=60", "--checkpoint_every=10"]
    run(*branch, f"--from={finished}:50", f"--job_log_dir={job}", "--profile=52:53")
    run(*branch, f"--from={job}:50", f"--job_log_dir={tmp_path}/back")
    assert losses(job) == runner.losses(tmp_path / "back") == runner.losses(finished)[50:]
    assert any(job.glob("profile/**/*.xplane.pb")) and not JobFolder(job).inherited.path.exists()

    before = storage.sizes(job)
    prompts = tmp_path / "prompts.txt"
    prompts.write_text("red\n")
    for command in (["eval", data], ["generate", f"--prompts={prompts}"], ["data", "--step=55"]):
        found, expected = (results(*command, f"--job_log_dir={each}") for each in (job, finished))
        assert found and found == expected
    run("export-hf", f"--job_log_dir={job}", root / "model")
    run("export-hf", f"--job_log_dir={finished}", tmp_path / "model")
    remote, local = (
        safetensors.numpy.load((each / "model/model.safetensors").read_bytes())
        for each in (root, tmp_path)
    )
    np.testing.assert_equal(remote, local)
    assert storage.sizes(job) == before


@pytest.mark.slow
def test_an_imported_model_trains_in_a_store_with_its_tokenizer(root, text_job, tmp_path):
    source = next(runner.unpack("huggingface", tmp_path).glob("**/tokenizer.json")).parent
    run("import-hf", source, f"--job_log_dir={root}/job")
    output = run("train", f"--job_log_dir={root}/job", text_job[1], "--steps=2")
    assert "Resuming from step 0" in output
    run("train", f"--from={root}/job:0", f"--job_log_dir={root}/branch", "--steps=2")
    assert losses(root / "branch") == losses(root / "job")
    run("export-hf", f"--job_log_dir={root}/branch", tmp_path / "model")
    assert (tmp_path / "model/tokenizer.json").exists()


@pytest.mark.slow
def test_two_hosts_share_a_job_in_a_store(root, text_job, finished):
    command = [*text_job, f"--job_log_dir={root}", "--steps=10", "--jax_fully_async_checkpoint"]
    for host in runner.start_hosts(2, *command, before=functools.partial(use, dict(os.environ))):
        host.wait()
    run(*text_job, f"--job_log_dir={root}", "--steps=12")
    np.testing.assert_allclose(losses(root), runner.losses(finished)[:12], atol=1e-5)
    assert (root / "train.rank1.log").exists()


@pytest.mark.slow
@pytest.mark.parametrize("outage", ["frozen", "refusing"])
def test_failed_requests_and_a_pause_lose_no_checkpoint(server, root, text_job, finished, outage):
    failed, _ = server.behave(fail_every=40)
    command = start(*text_job, f"--job_log_dir={root}", "--steps=30", "--keep_every=10")
    begun = root / "checkpoints/checkpoint_00000020"
    command.await_until(lambda: time.sleep(0.2) or begun.exists())
    if outage == "frozen":
        server.process.send_signal(signal.SIGSTOP)
    else:
        server.behave(fail_every=1)
    time.sleep(10)
    server.process.send_signal(signal.SIGCONT)
    server.behave(fail_every=40)
    command.wait()
    assert server.behave()[0] > failed + 10
    checkpoints = JobFolder(root).finished_checkpoints()
    assert {step: integrity.damage(path) for step, path in checkpoints.items()} == dict.fromkeys(
        [0, 10, 20, 30]
    )
    run(*text_job, f"--job_log_dir={root}", "--steps=32")
    assert losses(root) == runner.losses(finished)[:32]


@pytest.mark.slow
@pytest.mark.parametrize("ocdbt", [False, True])
def test_paxmls_own_input_and_both_layouts(root, ocdbt):
    command = ["train", f"--exp={runner.WORKLOADS}.TinyGpt", f"--job_log_dir={root}"]
    command.append(f"--tensorstore_use_ocdbt={ocdbt}")
    run(*command, "--steps=2")
    assert "Resuming from step 2" in run(*command, "--steps=3")
    assert (JobFolder(root).checkpoint(3) / "state/manifest.ocdbt").exists() == ocdbt
    assert "cannot rename" in run(*command, "--checkpoint_todelete_subdir=old", status=1)


@pytest.mark.slow
def test_paxmls_evaluator_reads_a_job_in_a_store(root, text_job):
    command = [*text_job, f"--job_log_dir={root}", "--steps=2", "--held_out=0.1"]
    run(*command)
    before = set(root.glob("summaries/**/events*"))
    run(*command, "--mode=eval")
    assert (root / "train.eval.log").exists() and set(root.glob("summaries/**/events*")) > before
