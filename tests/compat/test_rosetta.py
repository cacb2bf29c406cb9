import functools
import os
import re

import pytest

from tests.helpers import runner

CONFIGS = "paxml.contrib.gpu.scripts_gpu.configs"
SHRUNKEN = [
    f"--fdl.{x}"
    for x in (
        "NUM_LAYERS=2",
        "NUM_HEADS=4",
        "DIMS_PER_HEAD=8",
        "MODEL_DIMS=32",
        "HIDDEN_DIMS=48",
        "VOCAB_SIZE=384",
        "MAX_SEQ_LEN=32",
        "PERCORE_BATCH_SIZE=4",
        "ICI_MESH_SHAPE=[1,1,1]",
        "DCN_MESH_SHAPE=[1,1,1]",
        "FPROP_DTYPE=float32",
        "train.summary_interval_steps=1",
    )
]


def setting(**variables):
    return functools.partial(set_variables, variables)


def set_variables(variables):
    os.environ.update(variables)


@pytest.mark.wide_after(0)
@pytest.mark.parametrize(
    ("name", "reads_text"),
    [
        ("Pile126M", True),
        pytest.param("LLaMA7B", True, marks=pytest.mark.slow),
        pytest.param("Synthetic5B", False, marks=pytest.mark.slow),
    ],
)
def test_fused_losses_are_stocks(text_job, tmp_path, name, reads_text):
    job = ["train", f"--fdl_config={CONFIGS}.{name}", *SHRUNKEN, "--steps=5"]
    job += [text_job[1]] if reads_text else []
    for enabled in "01":
        flags = [f"--job_log_dir={tmp_path / enabled}", *(["--backend=cpu"] * int(enabled))]
        output = runner.run(*job, *flags, before=setting(ENABLE_TE=enabled))
        assert f"selects the {'fused' if enabled == '1' else 'stock'} layers" in output
    stock, fused = (dict(runner.losses(tmp_path / enabled)) for enabled in "01")
    assert len(stock) == 5
    assert fused == pytest.approx(stock, rel=1e-5)
    assert "with fused layers" in output
    assert not re.search("stay stock|as in stock", output)


def test_each_variable_is_honoured_or_reported(monkeypatch):
    variables = {"ENABLE_FP8": "1", "NVTE_FUSED_ATTN": "0", "NVTE_FWD_LAYERNORM_SM_MARGIN": "8"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.warns(UserWarning) as said:
        job = runner.describe()
    assert job.acceleration.options.fp8 == "delayed"
    assert all(any(name in str(each.message) for each in said) for name in variables)
    with pytest.warns(UserWarning, match="ENABLE_FP8|NVTE"):
        assert runner.describe("--fp8=current").acceleration.options.fp8 == "current"
    monkeypatch.setenv("ENABLE_TE", "yes")
    with pytest.raises(ValueError, match="ENABLE_TE must be 0 or 1"):
        runner.describe()


def test_boolq_compares_only_the_two_answers():
    import numpy as np
    from praxis.contrib.gpu.scripts_gpu.models import CustomMetricsLM
    from praxis.py_utils import NestedMap

    yes, no = 1, 2
    logits = np.array([[[9, 2, 1]], [[0, 2, 1]], [[0, 1, 2]], [[0, 1, 2]]], np.float32)
    batch = NestedMap(
        labels=np.array([[yes], [no], [no], [no]]),
        weights=np.ones((4, 1)),
        eval_sample_weights=np.array([1, 1, 1, 0]),
    )
    model = CustomMetricsLM(name="model", eval_task="boolq", boolq_yn_tokens=[[yes], [no]])
    assert tuple(map(float, model._boolq_accuracy(logits, batch))) == pytest.approx((2 / 3, 3))
