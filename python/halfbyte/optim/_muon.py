from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from halfbyte._arguments import choice, flag, number, whole
from halfbyte.optim import _foreign, _fused, _schedulers
from halfbyte.optim._avalanche import avalanche_method
from halfbyte.optim._base import Optimizer, Rate
from halfbyte.optim._method import Method
from halfbyte.optim._newton_schulz import COEFFICIENTS
from halfbyte.optim._parameters import Member, Parameters, members
from halfbyte.optim._routing import Router, Routing
from halfbyte.optim._settings import Group

_AUXILIARY_KEYS = ("lr", "betas", "eps", "weight_decay")
_AVALANCHE = {"lossless": False, "stochastic_rounding": True, "block_size": 32, "rule": "corrected"}


class Muon(Optimizer):
    """Muon, by Keller Jordan and others, for hidden matrices, and AdamW for everything else.

    Muon evens out the singular values of each matrix's momentum before it steps. That does not
    suit embeddings, heads, norms or biases, which take the auxiliary rule.

    Args:
        params: A module, which is routed by its layers' types and ties. Parameters, named
            parameters and groups without ``use_muon`` are routed by name and shape.
        lr: Muon's rate: about the spectral norm of a step.
        momentum: The decay of Muon's momentum.
        nesterov: Mix the gradient into the direction once more.
        ns_steps: The number of Newton-Schulz steps.
        weight_decay: Decoupled, as in AdamW.
        adam_lr, adam_betas, adam_eps: The auxiliary rule's settings. In its groups they are
            ``lr``, ``betas`` and ``eps``.
        adam_weight_decay: By default, ``weight_decay``.
        split_qkv: Orthogonalize the parts of fused q/k/v projections separately. ``True`` finds
            them; a mapping gives the parts' sizes for each name pattern.
        match_joint_norm: Give a split matrix's step the norm that it would have had whole.
        momentum_bits: 32, 8 or 4.
        aux: ``"adamw"``, or ``"avalanche"`` to keep the auxiliary state low-bit too.
        overrides: Group settings by name pattern, such as ``{"*.bias": {"weight_decay": 0}}``.
        adjust_lr: ``"original"``, or ``"match_rms_adamw"`` so that AdamW's rate carries over.
        coefficients: The iteration's polynomials: ``"jordan"`` or ``"polar_express"``.
        seed: Decides all stochastic rounding, independently of torch's generator.
        in_backward: Step each parameter as soon as the backward pass has its gradient, and free
            that. Gradients then cannot be accumulated or clipped.
    """

    _foreign_keys = _foreign.MUON
    # The model that is routed, while the optimizer is being built.
    _model: nn.Module | None = None

    def __init__(
        self,
        params: Parameters,
        lr: Rate = 0.02,
        *,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_steps: int = 5,
        weight_decay: float = 0.0,
        adam_lr: Rate = 3e-4,
        adam_betas: tuple[float, float] = (0.9, 0.95),
        adam_eps: float = 1e-10,
        adam_weight_decay: float | None = None,
        split_qkv: _fused.SplitQkv = False,
        match_joint_norm: bool = True,
        momentum_bits: int = 32,
        aux: str = "adamw",
        overrides: Mapping[str, Mapping[str, Any]] | None = None,
        adjust_lr: str = "original",
        coefficients: str = "jordan",
        seed: int = 0,
        in_backward: bool = False,
        **foreign: object,
    ) -> None:
        _foreign.refuse_arguments("Muon", foreign, self._foreign_keys)
        defaults: Group = {
            "lr": lr,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_steps": ns_steps,
            "weight_decay": weight_decay,
            "adam_lr": adam_lr,
            "adam_betas": adam_betas,
            "adam_eps": adam_eps,
            "adam_weight_decay": adam_weight_decay,
            "split_qkv": _fused.checked(split_qkv),
            "match_joint_norm": match_joint_norm,
            "momentum_bits": momentum_bits,
            "aux": aux,
            "overrides": _checked_overrides(overrides),
            "adjust_lr": adjust_lr,
            "coefficients": coefficients,
            "seed": seed,
            "use_muon": True,
        }
        try:
            self._method(defaults | _auxiliary(defaults))
        except ValueError as error:
            raise ValueError(f"among the auxiliary (adam_) settings, {error}") from None
        for override in defaults["overrides"].values():
            _foreign.refuse_keys(override, self._foreign_keys)
        if isinstance(params, nn.Module):
            self._model = params
        super().__init__(params, defaults, in_backward)
        self._model = None
        if (
            isinstance(params, nn.parallel.DistributedDataParallel)
            and not params.parameters_to_ignore
        ):
            self._replicas = params.process_group
        for asked in [defaults, *defaults["overrides"].values()]:
            _check_splits(_fused.checked(asked.get("split_qkv", False)), self.param_groups)
        names = [name for group in self.param_groups for name in group["param_names"]]
        used = {_first_match(name, defaults["overrides"]) for name in names}
        for pattern in defaults["overrides"].keys() - used:
            raise ValueError(f"overrides[{pattern!r}] is no parameter's first match; see routing()")

    @classmethod
    def _for_parts_of(cls, model: nn.Module, groups: list[Group], settings: Group) -> "Muon":
        """An optimizer whose groups are routed by their layers in `model`."""
        optimizer = cls.__new__(cls)
        optimizer._model = model
        cls.__init__(optimizer, groups, **settings)
        return optimizer

    def routing(self) -> Routing:
        """Each parameter's rule by name. It prints as a table."""
        routing = Routing()
        for position, group in enumerate(self.param_groups):
            for name in (member.name for member in members(group, position)):
                while name in routing:
                    name += f" (group {position})"
                routing[name] = "muon" if group["use_muon"] else group["aux"]
        return routing

    def handoff_to_adam(
        self,
        lr: Rate,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-10,
        *,
        schedulers: Iterable[Any] | None = None,
    ) -> int:
        """Gives Muon's parameters to the auxiliary rule with fresh state, and returns their number.

        The other groups keep their moments, and a second call changes nothing. `schedulers`
        continue from `lr`, with the rest of their schedules scaled alike. By default they are all
        of torch's that drive this optimizer.
        """
        settings = {"use_muon": False, "lr": number("lr", lr), "betas": betas, "eps": eps}
        self._method(self.defaults | settings)
        if schedulers is not None:
            schedulers = _schedulers.unwrapped(schedulers, self.param_groups)
        with self._exclusive():
            groups = {i: group for i, group in enumerate(self.param_groups) if group["use_muon"]}
            for group in groups.values():
                group.update(settings | _schedulers.with_rate(group, float(lr)))
                for tensor in group["params"]:
                    self.state.pop(tensor, None)
            _schedulers.follow(self.param_groups, groups, schedulers)
        return sum(len(group["params"]) for group in groups.values())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores a saved state exactly, from before or after a handoff."""
        before = [group["use_muon"] for group in self.param_groups]
        super().load_state_dict(state_dict)
        switched = [
            i for i, group in enumerate(self.param_groups) if group["use_muon"] != before[i]
        ]
        _schedulers.follow(self.param_groups, switched)

    def _method(self, group: Group) -> Method:
        aux = choice("aux", group["aux"], ("adamw", "avalanche"))
        if flag("use_muon", group["use_muon"]):
            return _muon_method(group, transposed=False, split=[])
        if missing := sorted(set(_AUXILIARY_KEYS) - group.keys()):
            raise ValueError(
                f"an auxiliary group lacks {missing}; to load a distributed checkpoint from after "
                "a handoff, call handoff_to_adam before get_state_dict"
            )
        if aux == "avalanche":
            # Avalanche4Bit's eps bounds the variance, where AdamW's is added to its root.
            eps = number("eps", group["eps"])
            return avalanche_method(_AVALANCHE | group | {"eps": eps * abs(eps)})
        return Method(
            "adamw",
            {key: number(key, group[key]) for key in ("lr", "eps", "weight_decay")}
            | {"betas": _foreign.betas(group), "seed": whole("seed", group["seed"])},
        )

    def _specialized(self, method: Method, group: Group, member: Member) -> Method:
        transposed = member.kind == "transposed"
        split = group.get("param_splits", {}).get(member.index_in_group, [])
        return (
            _muon_method(group, transposed, split)
            if group["use_muon"] and (transposed or split)
            else method
        )

    def _divided(self, group: Group, model: nn.Module | None) -> list[Group]:
        """A group for each rule and override."""
        if any(is_lazy(tensor) for tensor in group["params"]):
            raise ValueError("lazy parameters cannot be routed; run the model once first")
        if group.get("use_muon") is True:
            _foreign.refuse_keys(group, _foreign.MUON_ALONE)
        model = self._model if model is None else model
        if model not in (None, self._model) and "use_muon" not in group:
            raise ValueError(
                "a part of a model cannot be routed alone; pass the whole model with `overrides`, "
                "or give the group `use_muon`"
            )
        settings = self.defaults | group
        router = Router(model)
        overrides = _checked_overrides(settings["overrides"])
        buckets: dict[tuple[str, bool], list[Member]] = {}
        for member in members(settings, len(self.param_groups)):
            pattern = _first_match(member.name, overrides)
            asked = (group | overrides.get(pattern, {})).get("use_muon")
            use_muon = router.is_hidden(member) if asked is None else flag("use_muon", asked)
            buckets.setdefault((pattern, not use_muon), []).append(member)

        # The rate of a group that holds both kinds is Muon's.
        is_mixed = not all(is_auxiliary for _, is_auxiliary in buckets)
        own_keys = {key for key in _AUXILIARY_KEYS if key in group and f"adam_{key}" not in group}
        own_keys -= {"lr"} if is_mixed else set()
        groups = []
        for (pattern, is_auxiliary), chosen in sorted(buckets.items()) or [(("", True), [])]:
            override = overrides.get(pattern, {})
            rule = {"use_muon": True}
            if is_auxiliary:
                rule = _auxiliary(settings | override) | {key: group[key] for key in own_keys}
            groups.append(self._with_members(group | rule | override, chosen, model))
        _check_splits(_fused.checked(group.get("split_qkv", False)), groups)
        router.warn_of_guesses()
        return groups

    def _with_members(self, group: Group, chosen: list[Member], model: nn.Module | None) -> Group:
        setting = group["use_muon"] and _fused.checked((self.defaults | group)["split_qkv"])
        splits = {i: _fused.parts(setting, member, model) for i, member in enumerate(chosen)}
        return group | {
            "params": [member.tensor for member in chosen],
            "param_names": [member.name for member in chosen],
            "param_kinds": {i: member.kind for i, member in enumerate(chosen) if member.kind},
            "param_splits": {i: parts for i, parts in splits.items() if parts},
        }


def _muon_method(group: Group, transposed: bool, split: list[int]) -> Method:
    choices = {
        "momentum_bits": (32, 8, 4),
        "adjust_lr": ("original", "match_rms_adamw"),
        "coefficients": COEFFICIENTS,
    }
    return Method(
        "muon",
        {key: number(key, group[key]) for key in ("lr", "momentum", "weight_decay")}
        | {key: flag(key, group[key]) for key in ("nesterov", "match_joint_norm")}
        | {key: whole(key, group[key]) for key in ("ns_steps", "seed")}
        | {key: choice(key, group[key], choices[key]) for key in choices}
        | {"transposed": transposed, "split": split},
    )


def _auxiliary(settings: Group) -> Group:
    """The keys of an auxiliary group, from the `adam_` settings."""
    auxiliary = {key: settings[f"adam_{key}"] for key in _AUXILIARY_KEYS}
    decay = (
        settings["weight_decay"] if auxiliary["weight_decay"] is None else auxiliary["weight_decay"]
    )
    return auxiliary | {"weight_decay": decay, "use_muon": False}


def _first_match(name: str, patterns: Iterable[str]) -> str:
    return next((pattern for pattern in patterns if fnmatchcase(name, pattern)), "")


def _checked_overrides(overrides: Any) -> dict[str, Group]:
    overrides = {} if overrides is None else overrides
    if not isinstance(overrides, Mapping) or not all(
        isinstance(pattern, str) and isinstance(overrides[pattern], Mapping)
        for pattern in overrides
    ):
        raise ValueError("overrides must map name patterns to dictionaries of settings")
    return {pattern: dict(settings) for pattern, settings in overrides.items()}


def _check_splits(setting: bool | dict[str, list[int]], groups: list[Group]) -> None:
    """Refuses a request to split that has no effect on `groups`."""
    names = [group["param_names"][index] for group in groups for index in group["param_splits"]]
    patterns = ["*"] if setting is True else list(setting or [])
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            what = "fused q/k/v projection" if setting is True else f"match for {pattern!r}"
            raise ValueError(f"split_qkv finds no {what} among Muon's matrices; see routing()")
