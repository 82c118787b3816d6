from halfbyte._arguments import choice, flag, number, whole
from halfbyte.optim import _foreign
from halfbyte.optim._base import Optimizer, Rate
from halfbyte.optim._method import Method
from halfbyte.optim._parameters import Parameters
from halfbyte.optim._settings import Group


class Avalanche4Bit(Optimizer):
    """OpenBlade's Avalanche4Bit: a factored second moment and 4-bit momentum.

    It replaces AdamW at the same learning rate, with about 0.64 bytes of state a parameter instead
    of 8. Every setting may be given per group.

    Args:
        params: A module, parameters, named parameters or groups. Without a module, a 3-D tensor
            is a stack of matrices unless its group says ``kind="conv"``.
        lr: The learning rate, as a float or a tensor.
        betas: The decay of the momentum, of which 0 keeps none, and that of the squared gradients.
        eps: The floor on the variance, and so the square of what AdamW's ``eps`` would be.
        weight_decay: Decoupled, as in AdamW.
        lossless: Keep what rounding leaves of the momentum, in two more bytes a parameter.
        stochastic_rounding: Round the momentum stochastically. Rounded to nearest, small momentum
            never decays. Sixteen-bit weights are rounded stochastically regardless.
        block_size: The values that share a scale: an even number, fastest if it divides by 16.
        rule: ``"corrected"``, or ``"original"`` for the published equations.
        seed: Decides all stochastic rounding, independently of torch's generator.
        in_backward: Step each parameter as soon as the backward pass has its gradient, and free
            that. Gradients then cannot be accumulated or clipped.
    """

    _foreign_keys = _foreign.AVALANCHE

    def __init__(
        self,
        params: Parameters,
        lr: Rate = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-30,
        weight_decay: float = 0.01,
        lossless: bool = False,
        stochastic_rounding: bool = True,
        block_size: int = 32,
        rule: str = "corrected",
        seed: int = 0,
        in_backward: bool = False,
        **foreign: object,
    ) -> None:
        _foreign.refuse_arguments("Avalanche4Bit", foreign, self._foreign_keys)
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "lossless": lossless,
            "stochastic_rounding": stochastic_rounding,
            "block_size": block_size,
            "rule": rule,
            "seed": seed,
        }
        super().__init__(params, defaults, in_backward)

    def _method(self, group: Group) -> Method:
        return avalanche_method(group)


def avalanche_method(group: Group) -> Method:
    return Method(
        "avalanche",
        {key: number(key, group[key]) for key in ("lr", "eps", "weight_decay")}
        | {key: flag(key, group[key]) for key in ("lossless", "stochastic_rounding")}
        | {key: whole(key, group[key]) for key in ("block_size", "seed")}
        | {"betas": _foreign.betas(group)}
        | {"rule": choice("rule", group["rule"], ("corrected", "original"))},
    )
