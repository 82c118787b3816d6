"""Runs the built programs, and makes small random models with transformers."""

import contextlib
import functools
import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import ByteLevelBPETokenizer

ROOT = Path(__file__).parent.parent
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
ENGLISH = ROOT / "LICENSE-APACHE"
VOCABULARY = 400
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
needs_unix = pytest.mark.skipif(os.name != "posix", reason="needs Unix")


def limited(**limits):
    """Options that start a program under resource limits, such as `NOFILE=24`."""
    resource = pytest.importorskip("resource")

    def restrict():
        for name, limit in limits.items():
            resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (limit, limit))

    return {"preexec_fn": restrict}


@functools.cache
def programs():
    # `cargo test` builds the program and the examples too, so after it this compiles nothing.
    build = "cargo test --no-run --workspace --profile quick --locked --message-format json"
    output = subprocess.check_output(build.split(), cwd=ROOT, text=True)
    artifacts = [json.loads(line) for line in output.splitlines()]
    built = [a for a in artifacts if a.get("executable") and not a["profile"]["test"]]
    return {artifact["target"]["name"]: artifact["executable"] for artifact in built}


def command(*arguments):
    return [programs()["halfbyte"], *map(str, arguments)]


def halfbyte(*arguments, code=0, env=None, input="", **options):
    result = subprocess.run(
        command(*arguments),
        input=input,
        capture_output=True,
        encoding="utf-8",
        env={**os.environ, **(env or {})},
        timeout=600,
        **options,
    )
    assert result.returncode == code, result.stderr
    return result


def results(*arguments, **options):
    output = halfbyte(*arguments, "--json", **options).stdout
    return [json.loads(line) for line in output.split("\n") if line]


def untimed(answer):
    """What `run` reports, without what depends on the clock."""
    return {key: answer[key] for key in answer.keys() - {"drafted", "accepted", "tokens_per_s"}}


def refused(*arguments, naming, **options):
    """Expects exit code 1 and one line that holds every string of `naming`."""
    result = halfbyte(*arguments, code=1, **options)
    assert result.stdout == ""
    [line] = result.stderr.splitlines()
    assert line.startswith("error: ")
    for part in naming:
        assert str(part) in line


@contextlib.contextmanager
def typed(lines):
    """A terminal at which `lines` and Ctrl-D have been typed."""
    keyboard, terminal = pytest.importorskip("pty").openpty()
    os.write(keyboard, "".join(f"{line}\n" for line in lines).encode() + b"\x04")
    yield terminal
    os.close(keyboard)
    os.close(terminal)


def chat(model, lines, *options):
    """The answers to `lines`, and stderr."""
    with typed(lines) as terminal:
        result = halfbyte("run", model, "--json", *options, input=None, stdin=terminal)
    return [json.loads(line) for line in result.stdout.split("\n") if line], result.stderr


def our_logits(model, tokens, format="none", batches=None, precise=False):
    """`precise` turns off long runs, which round the weights again on processors with VNNI."""
    steps = ["precise"] * precise + [part.tolist() for part in tokens.split(batches or len(tokens))]
    output = subprocess.check_output([programs()["logits"], model, format, json.dumps(steps)])
    return torch.frombuffer(bytearray(output), dtype=torch.float32).view(len(tokens), -1)


def load(model, auto=transformers.AutoModelForCausalLM, **options):
    loaded, info = auto.from_pretrained(model, output_loading_info=True, **options)
    assert not any(info.values()), info
    return loaded


def load_decoded(folder, **options):
    """A compressed-tensors folder as transformers decodes it, computing in f32."""
    decode = transformers.CompressedTensorsConfig(dequantize=True)
    return load(folder, quantization_config=decode, dtype=torch.float32, **options)


def their_logits(model, tokens):
    return model(tokens[None]).logits[0].float()


def kl(reference, logits):
    """The divergence at each position."""
    p, q = reference.double().log_softmax(-1), logits.double().log_softmax(-1)
    return (p.exp() * (p - q)).sum(-1)


def random_tokens(count):
    return torch.randint(VOCABULARY, (count,), generator=torch.Generator().manual_seed(1))


def english_tokens(model, count):
    text = " ".join(ENGLISH.read_text().split())
    return torch.tensor(transformers.AutoTokenizer.from_pretrained(model)(text).input_ids[:count])


@functools.cache
def small_tokenizer():
    trained = ByteLevelBPETokenizer()
    trained.train([str(ENGLISH)], VOCABULARY, special_tokens=["<|endoftext|>"], show_progress=False)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=trained._tokenizer, eos_token="<|endoftext|>", chat_template=TEMPLATE
    )


def save_model(folder, kind="llama", dtype=torch.float32, shard="1GB", **settings):
    """Saves a random model whose predictions are sharp and depend on every tensor."""
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    if kind != "gpt2":
        sizes |= {"intermediate_size": 96, "num_key_value_heads": 2}
    sizes |= {"vocab_size": VOCABULARY, "max_position_embeddings": 512}
    ids = {"bos_token_id": 0, "eos_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, **(sizes | ids | settings))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        is_gain = parameter.ndim == 1 and name.endswith("weight")
        parameter.data.normal_(float(is_gain), 0.15)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    small_tokenizer().save_pretrained(folder)
    return folder


def edit_json(path, remove=(), **changes):
    values = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: values[key] for key in values if key not in remove}))


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path, metadata={"format": "pt"})


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


FOUR_BIT_FORMATS = ["nvfp4", "mxfp4", "nf4", "int4", "q4_0", "q4_1", "iq4_nl", "iq4_xs", "q4_k"]
# Triton's interpreter computes with NumPy, which warns of what masked lanes hold.
interpreter_warnings = pytest.mark.filterwarnings(
    "ignore:halfbyte's Triton kernel",
    "error:.*failed its check",
    "error:There is a performance drop",
    "ignore:.* encountered in:RuntimeWarning",
)
# A kernel that fails its first-use check would leave a right result, by the PyTorch path.
on_a_gpu = [
    pytest.mark.skipif(
        os.environ.get("TRITON_INTERPRET") == "1", reason="scripts/test-gpu runs this"
    ),
    pytest.mark.filterwarnings("ignore:halfbyte's Triton kernel", "error:.*failed its check"),
]
