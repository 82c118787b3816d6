"""`halfbyte.kv.quantize` and `halfbyte.kv.estimate`."""

import pytest
import torch
from training import assert_identical, normal, relative_error, vectors

from halfbyte import kv

VECTORS = vectors("kv")
# The original clamps its zero point, which ruins this case.
QUANTIZED = [name for name in VECTORS if name.startswith("q") and name != "q8_asym_positive"]


@pytest.mark.parametrize("case", QUANTIZED)
def test_the_reference_vectors_match(case):
    settings, expected = VECTORS[case]
    given = {key: expected[key] for key in ["scale", "zero_point"] if settings["reuse_scale"]}
    per = "channel" if settings["per_channel"] else "tensor"
    q = kv.quantize(
        expected["input"], settings["bits"], per=per, symmetric=settings["symmetric"], **given
    )
    assert_identical(q.codes(), expected["quantized"])
    assert_identical(q.scale, expected["scale"])
    assert_identical(q.zero_point, expected.get("zero_point"))
    assert_identical(q.dequantize(), expected["dequantized"])


def test_one_signed_data_survives_where_the_original_loses_it():
    expected = VECTORS["q8_asym_positive"][1]
    restored = kv.quantize(expected["input"], 8, symmetric=False).dequantize()
    assert relative_error(expected["dequantized"], expected["input"]) > 0.5
    assert relative_error(restored, expected["input"]) < 1e-3


@pytest.mark.parametrize("case", [name for name in VECTORS if name.startswith("savings")])
def test_the_estimate_has_the_reference_size_for_fp16(case):
    given, expected = VECTORS[case]
    usage = kv.estimate(
        tokens=given["max_seq_length"],
        batch=given["batch_size"],
        bits=given["bits"],
        layers=given["num_layers"],
        heads=given["num_heads"],
        head_size=given["head_dim"],
    )
    assert usage["fp16_nbytes"] / 2**20 == pytest.approx(expected["figures"][0].item())
    assert 12 / given["bits"] < usage["ratio"] < 16 / given["bits"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("per", ["channel", "token", "tensor"])
def test_awkward_data_round_trips_and_is_left_alone(per, symmetric, dtype):
    noise = normal((2, 5, 3, 7), 0).transpose(1, 2)
    top = torch.finfo(dtype).max
    for data in [noise * 0, noise * 0 - 3.5, noise.abs() + 9, noise * 1e-6, noise.sign() * top]:
        data = data.to(dtype)
        before, q = data.clone(), kv.quantize(data, per=per, symmetric=symmetric)
        error = (q.dequantize().double() - data.double()).abs()
        assert (error <= 0.5 * q.scale + 0.01 * data.double().abs() + 6e-8).all()
        assert q.dequantize().dtype == dtype
        assert q.nbytes == 105 + q.scale.nbytes * (1 if symmetric else 2)
        assert_identical(data, before)


def test_a_given_scale_clamps():
    q = kv.quantize(torch.tensor([-100.0, 0.75, 100.0]), per="tensor", scale=0.5)
    assert q.codes().tolist() == [-7, 2, 7]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 3}, "bits is 3.*4, 8"),
        ({"bits": 16}, "bits is 16"),
        ({"per": "head"}, "channel.*token.*tensor"),
        ({"scale": [1.0, 2.0]}, "2 values.*there are 3"),
        ({"scale": 0.0}, "positive"),
        ({"scale": 1.0, "zero_point": 1.0}, "symmetric"),
        ({"zero_point": 1.0, "symmetric": False}, "needs a `scale`"),
        ({"tensor": torch.tensor([[0, 1, torch.nan]])}, "column 2"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        kv.quantize(**{"tensor": torch.ones(2, 3)} | options)
