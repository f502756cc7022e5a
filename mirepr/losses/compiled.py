"""A loss under torch.compile.

A batch of one tile is traced as an ordinary graph. Anything else is one operator that the compiler does not look
into. That operator runs the eager loss and its backward pass, so it has the same memory, bank and collectives, and
its compile time is the same for any batch.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from mirepr.losses.calls import Call
from mirepr.losses.inputs import keys_as_tensor
from mirepr.pairs.critics import Critic, DotCritic
from mirepr.pairs.distributed import is_distributed
from mirepr.pairs.grid import tile_edge
from mirepr.pairs.handles import find
from mirepr.pairs.precision import without_autocast

if TYPE_CHECKING:
    from mirepr.losses.base import PairLoss

# In place of a handle: the loss's own critic, and a DotCritic whose scale and bias are the last tensors.
_OWN_CRITIC, _DOT_CRITIC = 0, 1


def can_trace(loss: "PairLoss", call: Call, critic: Critic) -> bool:
    first = call.features[0]
    if call.kind == "listed" or loss.memory_bank is not None or (loss.gather_distributed and is_distributed()):
        return False
    anchors, rows = first.shape[0], sum([z.shape[0] for z in call.features])
    is_square = call.kind == "in_batch" and (loss.negatives == "all" or len(call.features) != 2)
    cells = rows * rows if is_square else anchors * (rows - anchors)
    return anchors > 1 and cells <= tile_edge(first, critic.scorer, loss.tile_size) ** 2


def as_one_operator(loss: "PairLoss", call: Call, critic: Critic, half: torch.dtype | None) -> Tensor:
    # The operator finds gradients before a scaler's factor is known. In float16 they would underflow.
    half = None if half == torch.float16 else half
    features = [
        z.to(torch.promote_types(z.dtype, torch.float32)) if z.is_floating_point() else z for z in call.features
    ]
    of_critic: list[Tensor]
    if type(critic) is DotCritic:
        given = [critic.scale] if critic.bias is None else [critic.scale, critic.bias]
        handle, of_critic = _DOT_CRITIC, [x if isinstance(x, Tensor) else features[0].new_full((), x) for x in given]
    elif critic is loss.critic:
        handle, of_critic = _OWN_CRITIC, []
    else:
        handle, of_critic = id(critic), list(critic.parameters())
    tensors = [*features, *loss.parameters(), *of_critic]
    needed = [torch.is_grad_enabled() and x.requires_grad for x in tensors]
    keys = [x if x is None else keys_as_tensor(x, "ids and labels") for x in call.keys]
    flags = [torch.is_grad_enabled(), *call.flags]
    return _loss_and_gradients(id(loss), handle, call.kind, tensors, len(features), needed, keys, flags, half)[0]


@torch.library.custom_op("mirepr::loss_and_gradients", mutates_args=())
def _loss_and_gradients(
    loss_handle: int,
    critic_handle: int,
    kind: str,
    tensors: Sequence[Tensor],
    views: int,
    needed: Sequence[bool],
    keys: Sequence[Tensor | None],
    flags: Sequence[bool],
    half: torch.dtype | None,
) -> list[Tensor]:
    """The loss, and its gradient for each of `tensors` that is `needed`. The first flag is the caller's grad mode."""
    # An operator's body runs below autograd. Leaving inference mode is the public way back above it.
    with torch.inference_mode(False), torch.set_grad_enabled(flags[0]), without_autocast(tensors[0]):
        leaves = [x.detach().requires_grad_() if need else x.detach() for x, need in zip(tensors, needed, strict=True)]
        loss, parameters = find(loss_handle), leaves[views:]
        if critic_handle == _DOT_CRITIC:
            own = len(list(loss.parameters()))
            critic, parameters = DotCritic(*parameters[own:]), parameters[:own]
        else:
            critic = loss.critic if critic_handle == _OWN_CRITIC else find(critic_handle)
        step = _Step(loss, critic)
        named = dict(zip(dict(step.named_parameters()), parameters, strict=True))
        wanted = [x for x in leaves if x.requires_grad]
        return functional_call(step, named, (Call(kind, leaves[:views], keys, flags[1:]), half, wanted))


class _Step(nn.Module):
    """Forward and backward in one call, during which the operator's tensors stand in for the parameters."""

    def __init__(self, loss: "PairLoss", critic: Critic) -> None:
        super().__init__()
        # functional_call does not restore a module that it reaches by two names.
        self.loss, self.other_critic = loss, None if critic is loss.critic else critic

    def forward(self, call: Call, half: torch.dtype | None, wanted: list[Tensor]) -> list[Tensor]:
        value = self.loss.evaluate(call, self.other_critic or self.loss.critic, half)
        _check_depends_only_on(wanted, value)
        gradients = torch.autograd.grad(value, wanted, materialize_grads=True) if wanted else ()
        return [value.detach(), *(x.clone(memory_format=torch.contiguous_format) for x in gradients)]


def _check_depends_only_on(leaves: list[Tensor], value: Tensor) -> None:
    known, seen, waiting = {id(x) for x in leaves}, set(), [value.grad_fn]
    while waiting:
        node: Any = waiting.pop()
        if node is None or node in seen:
            continue
        if hasattr(node, "variable") and id(node.variable) not in known:
            raise ValueError(
                "the objective holds a tensor that needs a gradient, which a compiled loss cannot give it; "
                "make the objective an nn.Module, with that tensor as a parameter"
            )
        seen.add(node)
        waiting += [earlier for earlier, _ in node.next_functions]


@_loss_and_gradients.register_fake
def _shapes(
    _: int, __: int, ___: str, tensors: list[Tensor], views: int, needed: list[bool], *rest: Any
) -> list[Tensor]:
    in_double = any(x.dtype == torch.float64 for x in tensors[:views])
    value = tensors[0].new_empty((), dtype=torch.float64 if in_double else torch.float32)
    return [value, *(x.new_empty(x.shape) for x, need in zip(tensors, needed, strict=True) if need)]


def _save_gradients(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.needed = inputs[5]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output[1:])


def _scale_gradients(ctx: Any, upstream: list[Tensor]) -> tuple[Any, ...]:
    if torch.is_grad_enabled():
        raise RuntimeError("a compiled loss has no second derivative beyond one tile: call it outside torch.compile")
    saved = iter(ctx.saved_tensors)
    gradients = [next(saved) * upstream[0] if need else None for need in ctx.needed]
    # Every other argument gets None, in the shape that the argument has.
    return tuple(
        gradients if place == 3 else [None] * len(each) if isinstance(each, list) else None
        for place, each in enumerate(ctx.needs_input_grad)
    )


_loss_and_gradients.register_autograd(_scale_gradients, setup_context=_save_gradients)
