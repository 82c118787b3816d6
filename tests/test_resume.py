"""`quantize --resume`."""

import shutil
import subprocess
import time

import pytest
from families import save_family
from support import ENGLISH, command, contents, edit_tensors, halfbyte, save_model

SAMPLE = ["--calibrate", ENGLISH, "--calibration-windows", 2]


def work_of(out):
    return out.with_name(f".halfbyte-{out.name}.resume")


def run_until(condition, *arguments):
    """Kills the program once `condition` holds. Returns whether it ended by itself."""
    process = subprocess.Popen(command(*arguments, "--threads", 1), stderr=subprocess.PIPE)
    while process.poll() is None and not condition():
        time.sleep(0.001)
    process.kill()
    errors = process.communicate()[1]
    assert process.returncode != 1, errors
    return process.returncode == 0


def entries(out):
    try:
        return {path.name for path in work_of(out).iterdir() if path.suffix == ".work"}
    except FileNotFoundError:
        return set()


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("granitemoe", ["--self-calibrate", "--activations"]),
        ("lfm2", ["--format", "int4", "--clip", "zscore:2"]),
        ("gemma4 small", ["--effort", "high"]),
        ("qwen3_5_moe", ["--effort", "high", "--bits", 7]),
    ],
)
def test_a_run_that_is_killed_again_and_again_gives_the_same_bytes(name, flags, tmp_path, out):
    arguments = ["quantize", save_family(name, tmp_path / "model"), *SAMPLE, *flags]
    halfbyte(*arguments, "-o", tmp_path / "unbroken")
    seen, kills = set(), 0
    while not out.exists():
        resumed = [*arguments, "-o", out, "--resume"]
        kills += not run_until(lambda seen=seen: len(entries(out) - seen) > 2, *resumed)
        seen = seen | entries(out)
    assert kills > 1
    # The last kill may come between the output and the tidying.
    assert set(out.parent.iterdir()) - {work_of(out)} == {out}
    assert contents(out) == contents(tmp_path / "unbroken")


def test_other_jobs_and_damaged_work_are_never_mixed_in(tmp_path, out):
    model = save_model(tmp_path / "model", num_hidden_layers=24)
    arguments = ["quantize", model, "-o", out, *SAMPLE, "--resume", "--force"]
    assert not run_until(lambda: "final-streams.work" in entries(out), *arguments)
    kept = shutil.copytree(work_of(out), tmp_path / "kept")

    (text := tmp_path / "other.txt").write_text(ENGLISH.read_text().upper())
    changed = shutil.copytree(model, tmp_path / "changed")
    edit_tensors(changed, lambda tensors: tensors["model.layers.9.mlp.up_proj.weight"][3, 4].neg_())
    for other in [
        [*arguments, "--format", "nf4"],
        [text if argument == ENGLISH else argument for argument in arguments],
        [changed if argument == model else argument for argument in arguments],
    ]:
        assert f"{work_of(out)} holds work for another" in halfbyte(*other, code=1).stderr
    assert contents(work_of(out)) == contents(kept)

    assert "continuing" in halfbyte(*arguments).stderr
    assert not work_of(out).exists()
    expected = contents(out)
    for name in ["job.work", "final-0.work", "final-streams.work"]:
        path = shutil.copytree(kept, work_of(out)) / name
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 1
        path.write_bytes(data)
        assert "starting again" in halfbyte(*arguments).stderr
        assert contents(out) == expected
    (shutil.copytree(kept, work_of(out)) / "final-0.work").unlink()
    assert "delete its folder" in halfbyte(*arguments, code=1).stderr
    halfbyte("quantize", model, "-o", out, "--resume", code=2)
