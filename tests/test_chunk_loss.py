"""`chunk_loss` against each model's own loss."""

import copy
import inspect

import peft
import pytest
import torch
import transformers
from support import VOCABULARY, load, random_tokens, save_model
from test_peft import adapt
from torch.utils._python_dispatch import TorchDispatchMode
from training import assert_identical, relative_error

from halfbyte import HalfbyteConfig
from halfbyte.nn import _chunked_loss, chunk_loss

TOKENS = random_tokens(2 * 30).view(2, 30)
LABELS = TOKENS.masked_fill(torch.arange(30) < 7, -100)
CHUNK = 8


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(_chunked_loss, "CPU_CHUNK", (1, CHUNK))


class LogitCounter(TorchDispatchMode):
    """The most tokens whose logits one operator made."""

    most = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        is_logit_operator = func in (
            torch.ops.aten._log_softmax.default,
            torch.ops.aten.tanh.default,
        )
        if is_logit_operator and result.shape[-1] == VOCABULARY:
            self.most = max(self.most, result.numel() // VOCABULARY)
        return result


def run(model, labels=LABELS, **options):
    with torch.enable_grad(), LogitCounter() as counter:
        output = model(TOKENS, labels=labels, **options)
        (3 * output.loss).backward()
    gradients = [p.grad.flatten() for p in model.parameters() if p.requires_grad]
    return output, torch.cat(gradients), counter.most


@pytest.mark.filterwarnings("error:.*chunk_loss")
@pytest.mark.parametrize(
    ("kind", "settings", "options"),
    [
        ("llama", {"tie_word_embeddings": True}, {}),
        ("llama", {}, {"num_items_in_batch": torch.tensor(100)}),
        ("gemma2", {"final_logit_softcapping": 2.0, "head_dim": 16}, {}),
        ("granite", {"logits_scaling": 4.0}, {}),
        ("phi", {}, {}),
        ("mixtral", {"num_local_experts": 3}, {"output_router_logits": True}),
    ],
)
def test_the_loss_and_the_gradients_are_the_models_own(kind, settings, options, tmp_path):
    folder = save_model(tmp_path, kind, **settings)
    expected, expected_gradients, all_tokens = run(load(folder), **options)
    output, gradients, most = run(copy.deepcopy(chunk_loss(load(folder))), **options)
    assert (most, all_tokens) == (CHUNK, 60)
    assert relative_error(output.loss, expected.loss) < 1e-6
    assert relative_error(gradients, expected_gradients) < 1e-5
    assert_identical(output.logits + 0, expected.logits)


def test_an_adapted_packed_head_under_autocast(llama):
    def build():
        model = load(llama, quantization_config=HalfbyteConfig(overrides={"lm_head": "q8_0"}))
        return adapt(model, peft.LoraConfig(target_modules=["lm_head", "v_proj"]))

    with torch.autocast("cpu"):
        (expected, theirs, _), (output, ours, most) = run(build()), run(chunk_loss(build()))
    assert most == CHUNK
    assert relative_error(output.loss, expected.loss) < 1e-3
    assert relative_error(ours, theirs) < 0.03


def test_all_else_stays_as_it_was(llama):
    plain, model = load(llama), chunk_loss(chunk_loss(load(llama)))
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)
    assert type(model(TOKENS).logits) is torch.Tensor
    assert_identical(*(side.generate(TOKENS, max_new_tokens=3) for side in [model, plain]))
    torch.testing.assert_close(*(side(TOKENS, labels=LABELS).loss for side in [model, plain]))
    output, gradients, _ = run(model, torch.full_like(TOKENS, -100))
    assert output.loss.isnan()
    assert not gradients.any()
    model.lm_head.weight.add_(1)
    with pytest.raises(RuntimeError, match="before the optimizer"):
        output.logits.argmax(-1)
    with pytest.raises(TypeError, match="has a head"):
        chunk_loss(plain.model)


def test_trainer_trains_and_evaluates_alike(llama, tmp_path):
    def train(model):
        rows = [{"input_ids": row, "labels": row, "unused": 1} for row in TOKENS]
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=2,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=2,
            optim="sgd",
            learning_rate=0.1,
            save_strategy="no",
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        with torch.enable_grad():
            trainer.train()
        return torch.from_numpy(trainer.predict(rows).predictions)

    assert relative_error(train(chunk_loss(load(llama))), train(load(llama))) < 1e-4
