"""Which parameters get Muon, and how they are read."""

import pytest
import torch
import transformers
from support import SMOL
from torch import nn
from training import parameters, relative_error, train

from halfbyte.optim import Muon, newton_schulz

SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
MLP = {"intermediate_size": 96, "num_key_value_heads": 2}


def build(kind, auto="AutoModelForCausalLM", sizes=SIZES, **settings):
    config = transformers.AutoConfig.for_model(kind, **sizes, **settings)
    return getattr(transformers, auto).from_config(config)


def hidden(optimizer):
    return {name for name, rule in optimizer.routing().items() if rule == "muon"}


def matrices(model, *excluded):
    names = (name for name, p in model.named_parameters() if p.ndim >= 2)
    return {name for name in names if not any(part in name for part in excluded)}


def splits(optimizer):
    group = optimizer.param_groups[0]
    return {group["param_names"][i]: sizes for i, sizes in group["param_splits"].items()}


@pytest.mark.parametrize(
    ("model", "excluded"),
    [
        (lambda: build("llama", **MLP), ["embed_tokens", "lm_head"]),
        (lambda: build("llama", tie_word_embeddings=True, **MLP), ["embed_tokens"]),
        (lambda: build("llama", "AutoModel", **MLP), ["embed_tokens"]),
        (
            lambda: build("llama", "AutoModelForSequenceClassification", **MLP),
            ["embed_tokens", "score"],
        ),
        (lambda: build("gpt2"), ["wte", "wpe"]),
        (
            lambda: build("t5", "AutoModelForSeq2SeqLM", d_ff=48),
            ["shared", "lm_head", "relative_attention"],
        ),
        (lambda: build("mixtral", num_local_experts=3, **MLP), ["embed_tokens", "lm_head"]),
        (lambda: build("bert", "AutoModelForMaskedLM", intermediate_size=48), ["embeddings"]),
        (
            lambda: build("vit", "AutoModelForImageClassification", intermediate_size=48),
            ["cls_token", "position_embeddings", "classifier"],
        ),
        (
            lambda: build(
                "resnet",
                "AutoModelForImageClassification",
                {"hidden_sizes": [16, 32], "depths": [2, 2]},
            ),
            ["classifier"],
        ),
    ],
)
def test_transformers_models(model, excluded):
    model = model()
    optimizer = train(Muon(model), 1)
    assert hidden(optimizer) == matrices(model, *excluded)
    assert optimizer.routing().keys() == dict(model.named_parameters()).keys()


def test_routing_needs_no_familiar_names():
    def block():
        return nn.Sequential(nn.Linear(8, 16), nn.LayerNorm((2, 8)), nn.Linear(16, 8))

    model = nn.ModuleDict(
        {"a": nn.Linear(8, 30), "b": nn.Embedding(30, 8), "c": nn.Sequential(block(), block())}
    )
    assert hidden(Muon(model)) == {f"c.{i}.{j}.weight" for i in (0, 1) for j in (0, 2)}
    plain = nn.Sequential(nn.Conv1d(4, 8, 3), nn.Linear(8, 8), nn.Linear(8, 2))
    assert hidden(Muon(plain)) == {"0.weight", "1.weight"}
    assert hidden(Muon(nn.Linear(8, 8))) == {"weight"}


def test_heads_are_found_wherever_they_stand():
    def linear():
        return nn.Linear(8, 8)

    def stage(*layers):
        return nn.Sequential(*layers)

    for model, expected in [
        (
            nn.ModuleDict({"head": linear(), "body": stage(linear(), linear())}),
            {"body.0", "body.1"},
        ),
        (nn.ModuleDict({"a": linear(), "policy_head": linear(), "value_head": linear()}), {"a"}),
        (stage(stage(linear()), stage(linear()), stage(nn.LayerNorm(8), linear())), {"0.0", "1.0"}),
        (stage(nn.Conv2d(3, 8, 3), linear(), nn.Conv2d(8, 10, 1)), {"0", "1"}),
        (stage(nn.Embedding(8, 8), linear(), linear()), {"1"}),
    ]:
        assert hidden(Muon(model)) == {f"{name}.weight" for name in expected}


def test_parts_of_a_model_must_say_their_rule():
    first, second = nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False)
    with pytest.raises(ValueError, match="use_muon"):
        Muon([{"params": first}, {"params": second}])
    optimizer = Muon([{"params": first, "use_muon": True}, {"params": second, "use_muon": False}])
    assert optimizer.routing() == {"weight": "muon", "weight (group 1)": "adamw"}


def test_without_the_module_names_and_shapes_decide():
    model = build("llama", **MLP)
    assert Muon(model.named_parameters()).routing() == Muon(model).routing()
    with pytest.warns(UserWarning, match="cannot tell whether parameter 0"):
        assert len(hidden(Muon(parameters([(20_000, 4), (4, 4), (4,)])))) == 2


@pytest.mark.parametrize(
    ("layer", "view"),
    [
        (transformers.Conv1D(48, 12), lambda weight: weight.T),
        (nn.Conv1d(4, 48, 3), lambda weight: weight.flatten(1)),
        (nn.Conv2d(3, 48, 2), lambda weight: weight.flatten(1)),
        (nn.Conv3d(1, 48, (2, 2, 3)), lambda weight: weight.flatten(1)),
    ],
)
def test_layers_are_read_as_outputs_by_inputs(layer, view):
    layer.weight.zero_()
    train(Muon(layer, lr=1.0), 1)
    assert relative_error(-view(layer.weight), 2 * newton_schulz(view(layer.weight.grad))) < 1e-4


def test_the_table_and_overrides():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4))
    overrides = {"2.bias": {"lr": 0.5, "weight_decay": 0}, "1.weight": {"use_muon": False}}
    optimizer = Muon(model, weight_decay=0.1, aux="avalanche", overrides=overrides)
    assert str(optimizer.routing()).splitlines()[:3] == [
        "parameter  rule",
        "0.weight   muon",
        "0.bias     avalanche",
    ]
    assert [(g["param_names"], g["lr"], g["weight_decay"]) for g in optimizer.param_groups] == [
        (["0.weight"], 0.02, 0.1),
        (["0.bias", "1.bias", "2.weight"], 3e-4, 0.1),
        (["1.weight"], 3e-4, 0.1),
        (["2.bias"], 0.5, 0),
    ]


def test_groups_keep_their_own_settings_and_keys():
    a, b, c, d = parameters([(4, 4), (4, 4), (4, 4), (4,)])
    groups = [
        {"params": [a], "use_muon": True, "name": "first"},
        {"params": [b], "use_muon": False, "lr": 0.1, "betas": (0.5, 0.6)},
        {"params": [c, d], "lr": 0.3},
    ]
    optimizer = train(Muon(groups), 1)
    assert [(g["use_muon"], g["lr"]) for g in optimizer.param_groups] == [
        (True, 0.02),
        (False, 0.1),
        (True, 0.3),
        (False, 3e-4),
    ]
    assert (optimizer.param_groups[0]["name"], optimizer.param_groups[1]["betas"]) == (
        "first",
        (0.5, 0.6),
    )
    with pytest.raises(ValueError, match="Muon needs a matrix"):
        optimizer.add_param_group({"params": parameters([(4,)]), "use_muon": True})
    assert len(optimizer.param_groups) == 4


@pytest.mark.parametrize(
    ("model", "sizes"),
    [
        (lambda: build("gpt2", n_inner=96), [32, 32, 32]),
        (lambda: build("phi3", pad_token_id=0, **MLP), [32, 16, 16]),
        (lambda: build("gpt_bigcode"), [32, 8, 8]),
        (
            lambda: nn.TransformerEncoder(
                nn.TransformerEncoderLayer(32, 4, 96, batch_first=True), 2
            ),
            [32, 32, 32],
        ),
    ],
)
def test_fused_projections_are_found(model, sizes):
    assert list(splits(train(Muon(model(), split_qkv=True), 1)).values()) == [sizes, sizes]


def test_splits_that_would_be_wrong_are_refused():
    unequal = nn.ModuleDict({"qkv": nn.Linear(8, 16)})
    for model, setting, words in [
        (build("gpt_neox", intermediate_size=48), True, "interleaved"),
        (build("llama", **MLP), True, "no fused"),
        (nn.ModuleDict({"in_proj_qkvz": nn.Linear(8, 24)}), True, "give their sizes"),
        (unequal, True, "give their sizes"),
        (unequal, {"qkv.*": (8, 4, 5)}, "qkv.weight.*16 outputs"),
    ]:
        with pytest.raises(ValueError, match=words):
            Muon(model, split_qkv=setting)
    assert splits(Muon(unequal, split_qkv={"qkv.*": (8, 4, 4)})) == {"qkv.weight": [8, 4, 4]}


def test_the_low_bit_state_of_a_real_model():
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(SMOL)
        )
    tensors = [
        (name, torch.zeros(p.shape, requires_grad=True)) for name, p in model.named_parameters()
    ]
    for _, tensor in tensors:
        tensor.grad = torch.zeros(()).expand(tensor.shape)
    optimizer = Muon(tensors, momentum_bits=4, aux="avalanche")
    optimizer.step()
    assert 0.62 < optimizer.state_nbytes() / model.num_parameters() < 0.77
