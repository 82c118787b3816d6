"""peft's and transformers' usual recipes on packed weights."""

import subprocess
import sys

import peft
import pytest
import torch
import transformers
from accelerate.hooks import ModelHook, add_hook_to_module
from support import halfbyte, load, random_tokens, save_model
from training import assert_identical, relative_error
from transformers.integrations.accelerate import compute_module_sizes

from halfbyte import HalfbyteConfig, nn, quantize_model
from halfbyte.nn._transformers import Quantizer
from halfbyte.nn._weight import PackedWeight

TOKENS = random_tokens(24)[None]
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
TARGETS = {"target_modules": ["q_proj", "o_proj"]}
STACKS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def packed(folder, format="int8", **options):
    return load(folder, quantization_config=HalfbyteConfig(format, compute="float"), **options)


def decoded(folder):
    nn.dequantize_model(model := packed(folder))
    return model


def adapt(model, config):
    torch.manual_seed(0)
    model = peft.get_peft_model(model, config).eval()
    torch.manual_seed(0)
    for name, parameter in sorted(model.named_parameters()):
        if parameter.requires_grad and "ranknum" not in name:
            parameter.add_(0.05 * torch.randn_like(parameter))
    return model


def gradients(model):
    with torch.enable_grad():
        model(TOKENS, labels=TOKENS).loss.backward()
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


@pytest.mark.filterwarnings("ignore:the changed weights")
@pytest.mark.parametrize(
    "config",
    [
        lambda: peft.LoraConfig(use_dora=True, **TARGETS),
        lambda: peft.AdaLoraConfig(total_step=9, **TARGETS),
        lambda: peft.IA3Config(feedforward_modules=["o_proj"], **TARGETS),
        lambda: peft.OFTConfig(oft_block_size=16, **TARGETS),
        lambda: peft.BOFTConfig(boft_block_size=8, **TARGETS),
        lambda: peft.VeraConfig(r=8, **TARGETS),
        lambda: peft.LoHaConfig(**TARGETS),
        lambda: peft.LoKrConfig(**TARGETS),
        lambda: peft.HRAConfig(**TARGETS),
        lambda: peft.FourierFTConfig(n_frequency=50, scaling=20, **TARGETS),
        lambda: peft.MissConfig(r=8, **TARGETS),
        lambda: peft.RandLoraConfig(r=8, randlora_alpha=8, **TARGETS),
        lambda: peft.RoadConfig(group_size=16, **TARGETS),
        lambda: peft.LoraConfig(modules_to_save=["up_proj"], **TARGETS),
    ],
)
def test_each_kind_of_adapter_trains_and_merges_as_on_decoded_weights(config, pristine_llama):
    ours, theirs = adapt(packed(pristine_llama), config()), adapt(decoded(pristine_llama), config())
    assert relative_error(ours(TOKENS).logits, theirs(TOKENS).logits) < 1e-4
    assert relative_error(gradients(ours), gradients(theirs)) < 1e-3
    merged = [model.merge_and_unload()(TOKENS).logits for model in [ours, theirs]]
    assert relative_error(*merged) < 0.03


def test_a_module_to_save_is_saved_and_loaded_dense(llama, out):
    model = adapt(packed(llama), peft.LoraConfig(modules_to_save=["up_proj"], **TARGETS))
    model.save_pretrained(out)
    again = peft.PeftModel.from_pretrained(packed(llama), out)
    assert_identical(again(TOKENS).logits, model(TOKENS).logits)


def test_the_preparation_turns_checkpointing_on_and_keeps_the_codes(llama, monkeypatch):
    model = packed(llama, "nf4", dtype=torch.bfloat16)
    before, count = model.state_dict(), load(llama).num_parameters()
    monkeypatch.setattr(PackedWeight, "decode", lambda *_: pytest.fail("weights were decoded"))
    model = peft.prepare_model_for_kbit_training(model)
    assert model.is_gradient_checkpointing
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}
    codes = [key for key in before if key.endswith(("_packed", "_max"))]
    assert_identical(*([state[key] for key in codes] for state in [model.state_dict(), before]))
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    assert model.num_parameters() == count


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_lora_adapts_packed_experts_without_decoding_them(kind, tmp_path, out, monkeypatch):
    folder = save_model(tmp_path / "dense", kind, **EXPERTS)
    ours, theirs = (adapt(make(folder), peft.LoraConfig(**STACKS)) for make in [packed, decoded])
    expected = theirs(TOKENS).logits
    with monkeypatch.context() as patch:
        patch.setattr(PackedWeight, "decode", lambda *_: pytest.fail("weights were decoded"))
        assert relative_error(ours(TOKENS).logits, expected) < 1e-4
        assert relative_error(gradients(ours), gradients(theirs)) < 1e-3
    ours.save_pretrained(out)
    on_original = peft.PeftModel.from_pretrained(load(folder), out)
    assert relative_error(on_original(TOKENS).logits, expected) < 0.1
    with pytest.warns(UserWarning, match="quantized again"):
        assert relative_error(ours.merge_and_unload()(TOKENS).logits, expected) < 0.1


@pytest.mark.parametrize("is_stored", [False, True])
def test_device_maps_are_planned_with_the_packed_bytes(is_stored, tmp_path, out, monkeypatch):
    def preprocess(quantizer, model, **options):
        before(quantizer, model, **options)
        planned.append(compute_module_sizes(model, quantizer)[0][""])

    folder, planned = save_model(tmp_path / "dense", "mixtral", **EXPERTS), []
    before = Quantizer._process_model_before_weight_loading
    monkeypatch.setattr(Quantizer, "_process_model_before_weight_loading", preprocess)
    if is_stored:
        halfbyte("quantize", folder, "-o", out, "--layout", "halfbyte")
    model = (
        load(out, device_map="auto") if is_stored else packed(folder, "nvfp4", device_map="auto")
    )
    assert planned[0] == pytest.approx(model.get_memory_footprint(), rel=0.01)


def test_accelerates_hooks_survive_quantization(tmp_path):
    folder = save_model(tmp_path, "gpt2")
    hooked, plain = load(folder), load(folder)
    for module in list(hooked.modules()):
        add_hook_to_module(module, ModelHook())
    for change in [quantize_model, nn.dequantize_model]:
        change(hooked)
        change(plain)
        assert_identical(hooked(TOKENS).logits, plain(TOKENS).logits)


@pytest.mark.parametrize("layout", ["compressed-tensors", "modelopt"])
def test_nvfp4_stays_packed_whatever_its_layout(layout, llama, out):
    halfbyte("quantize", llama, "-o", out, "--layout", layout)
    halfbyte("quantize", llama, "-o", ours := out.with_name("ours"), "--layout", "halfbyte")
    model = load(out, quantization_config=HalfbyteConfig(), dtype=torch.float32)
    assert isinstance(model.model.layers[0].mlp.up_proj, nn.Linear)
    assert relative_error(model(TOKENS).logits, load(ours)(TOKENS).logits) < 0.03
    with pytest.raises(ValueError, match="nvfp4 already"):
        load(out, quantization_config=HalfbyteConfig("nf4"))


def test_a_whole_model_compiles_into_one_graph(llama):
    config = HalfbyteConfig(overrides={"embed_tokens": "q8_0"})
    model = load(llama, quantization_config=config)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert relative_error(compiled(TOKENS, use_cache=False).logits, model(TOKENS).logits) < 0.02


def test_bitsandbytes_arguments_get_their_replacement():
    for key in transformers.BitsAndBytesConfig().to_dict():
        if not key.startswith(("_", "quant_method")):
            with pytest.raises(TypeError, match=f"{key} is an argument of BitsAndBytesConfig; "):
                HalfbyteConfig(**{key: True})


def test_the_import_alone_registers_the_layout():
    code = """
import halfbyte
from transformers.quantizers import AutoQuantizationConfig
AutoQuantizationConfig.from_dict({"quant_method": "halfbyte", "format": "nvfp4"})"""
    subprocess.run([sys.executable, "-c", code], check=True)
