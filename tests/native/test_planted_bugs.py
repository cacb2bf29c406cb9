"""The sanitizers' verdict means something only if they catch a bug. See tests/emulator/BUILD."""

import platform

import jax
import pytest

from te_praxis import ops
from tests.emulator import backend as emulator
from tests.helpers.numerics import normal

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="the emulator needs x86-64"),
]


@pytest.mark.parametrize(
    ("bug", "report"), [("missing_barrier", "data race"), ("overrun", "heap-buffer-overflow")]
)
def test_a_planted_bug_fails_the_replay(tmp_path, bug, report):
    """The replayer has served a sound call before, as it has in the op suite."""
    with emulator.recording(tmp_path / "sound"), jax.default_device(jax.devices("cpu")[0]):
        ops.rope(normal(0, 1, 9, 2, 8), backend="emulated").block_until_ready()
    emulator.assert_replays(bug, tmp_path / "sound")
    with emulator.recording(tmp_path / "calls"), jax.default_device(jax.devices("cpu")[0]):
        gradient = jax.grad(
            lambda gamma: ops.rms_norm(normal(0, 200, 37), gamma, backend="emulated").sum()
        )
        gradient(normal(1, 37)).block_until_ready()
    emulator.assert_clean_under_sanitizers(tmp_path / "calls")
    with pytest.raises(AssertionError, match=report):
        emulator.assert_replays(bug, tmp_path / "calls")
