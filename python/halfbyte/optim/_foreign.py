"""Other optimizers' settings: each is honoured, changes nothing, or is refused with its remedy."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from halfbyte._arguments import number, pair


class Foreign(NamedTuple):
    """Another optimizer's setting, and the values at which we do what that optimizer does."""

    remedy: str
    harmless: tuple[object, ...] = (None,)


_MISSING = Foreign("it is not implemented, so remove it", (None, False))
_NEEDLESS = "halfbyte has no use for it, so remove it"
# These are checked at every step, since scripts switch them on in a running optimizer.
_SWITCHES = ("maximize", "amsgrad", "differentiable")

_COMMON = dict.fromkeys(
    [*_SWITCHES, "dampening", "centered", "relative_step", "scale_parameter", "warmup_init"],
    _MISSING,
) | {
    "wd": Foreign("use weight_decay"),
    "decoupled_weight_decay": Foreign("the decay is always decoupled, so remove it", (None, True)),
    "correct_bias": Foreign("the bias is always corrected, so remove it", (None, True)),
    "clip_threshold": Foreign("it is not a setting here, so remove it", (None, 1)),
    "decay_rate": Foreign("use the second of betas"),
    "update_proj_gap": Foreign("GaLore's projection is not implemented, so remove its keys"),
}

AVALANCHE = _COMMON | {
    "momentum": Foreign("use the first of betas"),
    "nesterov": _MISSING,
    "use_muon": Foreign('use halfbyte.optim.Muon(aux="avalanche")', (None, False)),
}

MUON = _COMMON | {
    "adjust_lr_fn": Foreign("use adjust_lr"),
    "ns_coefficients": Foreign(
        'use coefficients="jordan" or "polar_express"', (None, (3.4445, -4.775, 2.0315))
    ),
    "backend_steps": Foreign("use ns_steps"),
    "adamw_lr": Foreign("use adam_lr"),
    "adamw_betas": Foreign("use adam_betas"),
    "adamw_eps": Foreign("use adam_eps"),
    "adamw_wd": Foreign("use adam_weight_decay"),
}

# A group that is Muon's alone has no auxiliary rule to give these to.
MUON_ALONE = {
    "betas": Foreign("use momentum"),
    "eps": Foreign("the iteration's is fixed at 1e-7, and AdamW's is adam_eps", (None, 1e-7)),
}

# In a group these are honoured or change no result, but no constructor takes them.
_ARGUMENT_REMEDIES = {
    **dict.fromkeys(["chunk", "fp32_max_elems", "foreach", "fused", "capturable"], _NEEDLESS),
    **dict.fromkeys(["beta1", "beta2"], "use betas=(beta1, beta2)"),
    **dict.fromkeys(["muon_params", "adamw_params"], "pass the model, or groups with use_muon"),
    "betas": "use momentum for the matrices, and adam_betas for the rest",
    "eps": MUON_ALONE["eps"].remedy,
}


def refuse_arguments(owner: str, arguments: Mapping[str, Any], table: dict[str, Foreign]) -> None:
    for key in arguments:
        remedy = table[key].remedy if key in table else _ARGUMENT_REMEDIES.get(key)
        raise TypeError(f"{owner} takes no argument {key!r}; {remedy or 'see its docstring'}")


def refuse_keys(group: Mapping[str, Any], table: dict[str, Foreign]) -> None:
    for key, foreign in table.items():
        if group.get(key) not in foreign.harmless:
            raise ValueError(f"a group has another optimizer's {key}; {foreign.remedy}")


def refuse_switches(group: Mapping[str, Any]) -> None:
    for key in _SWITCHES:
        if group.get(key):
            raise ValueError(f"{key} is not implemented; remove it from the group")


def betas(group: Mapping[str, Any]) -> tuple[float, float]:
    """A group's decays. The original Avalanche4Bit calls them `beta1` and `beta2`."""
    beta1, beta2 = pair("betas", group["betas"])
    return number("beta1", group.get("beta1", beta1)), number("beta2", group.get("beta2", beta2))
