"""Small random models of transformers on a GPU, against the same on the CPU."""

import peft
import pytest
import torch
import transformers
from families import load_family, save_family
from support import contents, kl, load, on_a_gpu, random_tokens, save_model
from training import relative_error

import halfbyte
from halfbyte import HalfbyteConfig, KVCache

pytestmark = on_a_gpu
TOKENS = random_tokens(140)[None]
DEVICES = ["cpu", "cuda"]


def quantized(folder, device, **options):
    config = HalfbyteConfig(compute="float")
    return load_family(folder, quantization_config=config, device_map=device, **options)


@pytest.mark.parametrize(
    "name", ["smollm3", "qwen3_moe", "qwen3_5", "qwen3_5_moe", "gemma4 mixture", "gpt_oss", "lfm2"]
)
def test_a_family_generates_alike(tmp_path, name):
    folder, runs = save_family(name, tmp_path / "model"), []
    for device, dtype in [
        ("cpu", torch.float32),
        ("cuda", torch.float32),
        ("cuda", torch.bfloat16),
    ]:
        model = quantized(folder, device, dtype=dtype, attn_implementation="halfbyte")
        tokens, cache = TOKENS.to(device), KVCache(model.config, 8)
        pieces = tokens.split([120, 10] + [1] * 10, 1)
        runs.append(torch.cat([model(x, past_key_values=cache).logits[0].cpu() for x in pieces]))
    assert kl(runs[0], runs[1]).mean() < 1e-3
    assert kl(runs[0], runs[2]).median() < 0.05
    beams = {"num_beams": 2, "max_new_tokens": 3, "min_new_tokens": 3}
    assert model.generate(tokens, past_key_values=KVCache(model.config), **beams).shape == (1, 143)


@pytest.mark.parametrize("name", ["smollm3", "mixtral"])
def test_adapters_get_the_same_gradients(tmp_path, name):
    folder, runs = save_family(name, tmp_path / "model"), []
    experts = ["experts.gate_up_proj", "experts.down_proj"] if name == "mixtral" else None
    for device in DEVICES:
        model = peft.prepare_model_for_kbit_training(quantized(folder, device))
        lora = peft.LoraConfig(target_modules=["q_proj", "o_proj"], target_parameters=experts)
        model = peft.get_peft_model(model, lora).train()
        trained = [tensor for tensor in model.parameters() if tensor.requires_grad]
        torch.manual_seed(0)
        for tensor in trained:
            tensor.copy_(0.05 * torch.randn(tensor.shape))
        halfbyte.nn.chunk_loss(model)
        with torch.enable_grad():
            model(TOKENS.to(device), labels=TOKENS.to(device)).loss.backward()
        runs.append([tensor.grad.cpu() for tensor in trained])
    for expected, found in zip(*runs, strict=True):
        assert relative_error(found, expected) < 1e-3


def test_saving_and_exporting_write_the_same_files(tmp_path):
    folder = save_model(tmp_path / "model")
    for device in DEVICES:
        model = quantized(folder, device)
        model.save_pretrained(tmp_path / device / "saved")
        halfbyte.export(load(folder, device_map=device), tmp_path / device / "exported")
    for name in ["saved", "exported"]:
        weights = [(tmp_path / d / name / "model.safetensors").read_bytes() for d in DEVICES]
        assert weights[0] == weights[1]
    assert contents(tmp_path / "cpu" / "saved") == contents(tmp_path / "cuda" / "saved")
    again = load(tmp_path / "cuda" / "saved", device_map="cuda")
    assert again(TOKENS.cuda()).logits.equal(model(TOKENS.cuda()).logits)


@pytest.mark.parametrize("options", [{}, {"effort": "high"}, {"activations": True}])
def test_calibration_loses_as_little(tmp_path, options):
    folder, losses = save_model(tmp_path), []
    for device in DEVICES:
        model, tokens = load(folder).to(device), TOKENS.to(device)
        exact = model(tokens).logits
        halfbyte.quantize_model(model, calibration=[tokens], **options)
        losses.append(kl(exact, model(tokens).logits).mean().item())
    assert losses[1] == pytest.approx(losses[0], rel=0.3)


@pytest.mark.parametrize("optimizer", ["avalanche", "muon"])
def test_trainer_learns_and_resumes(tmp_path, optimizer):
    folder, runs = save_model(tmp_path / "model"), []
    data = [{"input_ids": TOKENS[0], "labels": TOKENS[0]}] * 4
    settings = {"max_steps": 20, "save_steps": 10, "learning_rate": 0.01, "bf16": True}
    for checkpoint in [None, tmp_path / "run" / "checkpoint-10"]:
        arguments = transformers.TrainingArguments(tmp_path / "run", **settings, report_to=[])
        model = load(folder).cuda()
        ours = halfbyte.optim.from_training_arguments(model, arguments, optimizer=optimizer)
        trainer = transformers.Trainer(
            model, arguments, train_dataset=data, optimizers=(ours, None)
        )
        with torch.enable_grad():
            trainer.train(checkpoint and str(checkpoint))
        runs.append(model(TOKENS.cuda(), labels=TOKENS.cuda()).loss.item())
    assert runs[0] < load(folder)(TOKENS, labels=TOKENS).loss / 2
    assert runs[1] == pytest.approx(runs[0], rel=0.02)
