"""`attn_implementation="halfbyte"`: attention on the packed pages of a `KVCache`."""

import sys
import warnings
from typing import Any

import torch

from halfbyte._gradients import forbid_backward
from halfbyte.kv._native_pages import NativeView
from halfbyte.kv._states import NO_TRAINING, States, Step


def make_mask(*arguments: Any, **options: Any) -> Any:
    """The mask that SDPA takes, which a model with attention code of its own would misread."""
    from transformers.masking_utils import sdpa_mask

    config = type(options.get("config"))
    code = sys.modules.get(config.__module__.replace(".configuration_", ".modeling_"))
    is_model = code is not None and ".modeling_" in code.__name__
    if is_model and not hasattr(code, "ALL_ATTENTION_FUNCTIONS"):
        raise ValueError(
            f'the model of {config.__name__} cannot take attn_implementation="halfbyte"; '
            "drop that argument, and KVCache still works"
        )
    return sdpa_mask(*arguments, **options)


def attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Returns [batch, tokens, heads, head size]. Without a `KVCache`, torch does the work."""
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    if options.get("is_causal") is None:
        options["is_causal"] = getattr(module, "is_causal", True)
    if isinstance(key, States) and isinstance(value, States) and key.step is value.step:
        obstacle = _obstacle(attention_mask, dropout, options)
        if obstacle is not None:
            warnings.warn(
                f"halfbyte's attention decodes the cache, because of {obstacle}", stacklevel=2
            )
        else:
            seen = _visibility(key.step, query, attention_mask, options["is_causal"])
            # Off the CPU, torch's fused attention is the fastest for a prompt.
            if query.shape[2] == 1 or isinstance(key.step.view, NativeView):
                extras = options.get("softcap"), options.get("s_aux")
                output = key.step.view.attend(query.detach(), seen, scale, *extras).to(query.dtype)
                return forbid_backward(NO_TRAINING, output, query, *key.step.new), None
    if options.get("softcap") is None and options.get("s_aux") is None:
        from transformers.integrations.sdpa_attention import sdpa_attention_forward

        arguments = module, query, key, value, attention_mask, dropout, scaling
        return sdpa_attention_forward(*arguments, **options)[0], None
    return _step_by_step(query, key, value, attention_mask, dropout, scale, options), None


def _obstacle(mask: torch.Tensor | None, dropout: float, options: dict[str, Any]) -> str | None:
    if dropout:
        return "dropout; call model.eval()"
    if options.get("position_bias") is not None:
        return "a position bias"
    if mask is None:
        return None
    if mask.ndim != 4 or mask.shape[1] != 1:
        return "a mask that differs between heads"
    is_bias = mask.is_floating_point() and bool(((mask != 0) & (mask > -1e4)).any())
    return "a mask that adds to the scores" if is_bias else None


def _visibility(
    step: Step, query: torch.Tensor, mask: torch.Tensor | None, is_causal: bool
) -> torch.Tensor | None:
    """What each query sees, as [batch, queries, tokens], or nothing if that is all before it."""
    batch, heads, tokens, head_size = query.shape
    if (batch, head_size) != (step.shape[0], step.shape[3]) or heads % step.shape[1]:
        raise ValueError(f"queries of shape {list(query.shape)} do not fit keys of {step.shape}")
    if mask is None and is_causal:
        return None
    if mask is None:
        mask = query.new_ones(1, 1, tokens, step.shape[2], dtype=torch.bool)
    seen = mask == 0 if mask.is_floating_point() else mask.bool()
    seen = seen[:, 0, :, : step.shape[2]].expand(batch, tokens, step.shape[2])
    _learn_padding(step, seen)
    return seen


def _learn_padding(step: Step, seen: torch.Tensor) -> None:
    """An update gets no mask, so it is repeated if the mask shows that it began with padding."""
    declare, step.declare_padding = step.declare_padding, None
    if declare is not None and seen.shape[1] == step.new[0].shape[2]:
        sees_itself = seen.diagonal(seen.shape[2] - seen.shape[1], 1, 2)
        counts = (sees_itself.cumsum(1) == 0).sum(1).tolist()
        if any(counts):
            step.view = declare(counts)


def _step_by_step(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    dropout: float,
    scale: float,
    options: dict[str, Any],
) -> torch.Tensor:
    """For soft caps and sink scores, which torch's fused attention lacks."""
    group = query.shape[1] // key.shape[1]
    tokens = query.shape[2]
    scores = (query @ key.repeat_interleave(group, 1).mT * scale).float()
    if (cap := options.get("softcap")) is not None:
        scores = cap * torch.tanh(scores / cap)
    if mask is None and tokens > 1 and options["is_causal"]:
        mask = torch.ones(scores.shape[2:], dtype=torch.bool, device=scores.device).tril()
    if mask is not None:
        lowest = torch.finfo(scores.dtype).min
        scores = scores + mask if mask.is_floating_point() else scores.where(mask, lowest)
    if (sinks := options.get("s_aux")) is not None:
        scores = torch.cat([scores, sinks.view(-1, 1, 1).expand(*scores.shape[:3], 1)], -1)
    weights = torch.nn.functional.dropout(scores.softmax(-1)[..., : key.shape[2]], dropout)
    return (
        (weights.to(value.dtype) @ value.repeat_interleave(group, 1)).transpose(1, 2).contiguous()
    )
