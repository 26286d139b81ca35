"""What one layer's tensors do to its weight: LoRA and LoCon, DoRA, LoHa, LoKr, and plain differences."""

import torch
from torch import Tensor


def changed_weight(
    weight: Tensor, factors: dict[str, Tensor], scale: float, gain: float, alpha: float | None
) -> Tensor:
    """W + scale · ΔW. It takes what it uses out of `factors`. `gain` stands in for a missing α/rank.

    A missing factor raises `KeyError`, and one of another layer `ValueError` or `RuntimeError`.
    """
    update, rank = _update(factors)
    # A linear layer and a 1×1 convolution are interchangeable, and trainers do interchange them.
    if len(update) != len(weight):
        raise ValueError
    update = update.reshape(weight.shape)
    if alpha is not None and rank:
        gain = alpha / rank
    if (lengths := factors.pop("dora_scale", None)) is None:
        return torch.add(weight, update, alpha=scale * gain)
    # DoRA: W + ΔW gives the direction of each row (or column), and `lengths` its length.
    direction = torch.add(weight, update, alpha=gain)
    kept = 1 if lengths.ndim > 1 and len(lengths) == 1 else 0
    norms = torch.linalg.vector_norm(
        direction, dim=[d for d in range(weight.ndim) if d != kept], keepdim=True
    )
    return torch.lerp(weight, direction * lengths.reshape(norms.shape) / norms.clamp(min=1e-12), scale)


def _update(factors: dict[str, Tensor]) -> tuple[Tensor, int | None]:
    """ΔW before it is scaled, and the rank that α is divided by, if α counts."""
    take = factors.pop
    if "diff" in factors:
        return take("diff"), None
    kinds = {name.partition("_")[0] for name in factors}
    if "hada" in kinds:  # LoHa: two low-rank matrices, multiplied by element
        rank = len(factors["hada_w1_b"])
        first, second = (
            _product(take(f"hada_w{i}_a"), take(f"hada_w{i}_b"), take(f"hada_t{i}", None)) for i in "12"
        )
        return first * second, rank
    if "lokr" in kinds:  # LoKr: a Kronecker product; either side may be low-rank
        ranks = [len(factors[name]) for name in ("lokr_w2_b", "lokr_w1_b") if name in factors]
        first, second = (
            take(name)
            if name in factors
            else _product(take(f"{name}_a"), take(f"{name}_b"), take(core, None))
            for name, core in (("lokr_w1", "lokr_t1"), ("lokr_w2", "lokr_t2"))
        )
        return torch.kron(first.contiguous(), second.flatten(1).contiguous()), ranks[0] if ranks else None
    up, down, core = take("up").flatten(1), take("down"), take("mid", None)
    return _product(up if core is None else up.T, down, core), len(down)


def _product(left: Tensor, right: Tensor, core: Tensor | None) -> Tensor:
    """[out, r] · [r, in, ...] as a matrix. In Tucker form `left` is [r, out], and `core` [r, r, k, k]."""
    if core is None:
        return left @ right.flatten(1)
    return torch.einsum("rshw,ro,si->oihw", core, left, right.flatten(1)).flatten(1)
