"""A ReLU convnet that timm lacks, as the same function in the one timm model whose blocks a config file can list.

That model is a stem of stride 2 and then any chain of convolutions, each with a ReLU. Four rewrites bring a net
to this form, and none changes its features:

- A ResNet's shortcut becomes spare channels that the block's layers copy along.
- The stem gathers each 2 × 2 cell of pixels into channels. Layers before the net's first stride work on those cells.
- A mean over part of the image becomes the mean of a copy whose other positions are switched off.
- A projection head's hidden layer follows the pooling, and what is affine after it becomes the classifier.
"""

from itertools import product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from timm.models.resnet import BasicBlock, Bottleneck, ResNet
from torch import Tensor, nn

from mirepr.models.convnet import LayoutPool
from mirepr.models.encoder import Encoder

CONTAINER = "mobilenetv5_base"

_CHANNEL_MULTIPLE = 8  # timm rounds the widths of blocks to this
_SILENCE = -1e9  # a weight that switches a ReLU off


class Inexpressible(Exception):
    """The net has a part that a chain of convolutions cannot hold."""


class Layer(NamedTuple):
    """relu(convolution), plus the input if `adds_input`. The kernel is odd, and its padding keeps the size."""

    weight: Tensor
    bias: Tensor
    stride: int = 1
    adds_input: bool = False
    trims: int = 0  # rows and columns that the original, having no padding, lacks at the far edges
    is_depthwise: bool = False


def restage(encoder: Encoder) -> tuple[list[Layer], dict[str, Any]]:
    """The container's stem, blocks, hidden layer and classifier, and the arguments with which timm builds it."""
    stem, *blocks = _on_cells(_chain(encoder.backbone), encoder.in_channels, encoder.image_size)
    side = encoder.image_size
    for layer in (stem, *blocks):
        side = -(-side // layer.stride)
    pool = next((module for module in encoder.backbone.modules() if isinstance(module, LayoutPool)), LayoutPool(0))
    masking, readout = _before_pooling(pool, len(blocks[-1].bias), side)
    blocks += masking
    hidden, classifier = _after_pooling(encoder, readout)
    arguments = {
        "in_chans": encoder.in_channels,
        "num_classes": encoder.num_features,
        "stem_size": _rounded(len(stem.bias)),
        "block_args": [[_block_arguments(block)] for block in blocks],
        "num_features": len(hidden.bias),
        "use_msfa": False,
        "act_layer": "relu",
        "norm_layer": "batchnorm2d",
    }
    return [stem, *blocks, hidden, classifier], arguments


def fill_container(model: Any, layers: list[Layer]) -> None:
    """Channels that timm's rounding added stay at zero."""
    blocks = [(block.conv, block.bn1) for (block,) in model.blocks]
    places = [(model.conv_stem.conv, model.conv_stem.bn), *blocks, (model.conv_head, model.norm_head)]
    for (convolution, norm), layer in zip(places, layers[:-1], strict=True):
        for parameter in (*convolution.parameters(), norm.bias):
            parameter.zero_()
        outputs, inputs = layer.weight.shape[:2]
        convolution.weight[:outputs, :inputs], norm.bias[:outputs] = layer.weight, layer.bias
        norm.running_var.fill_(1 - norm.eps)
    model.classifier.load_state_dict({"weight": layers[-1].weight.flatten(1), "bias": layers[-1].bias})


def _block_arguments(layer: Layer) -> dict[str, Any]:
    shape = {"out_chs": _rounded(len(layer.bias)), "kernel_size": layer.weight.shape[-1], "stride": layer.stride}
    return {
        "block_type": "cn",
        **shape,
        "skip": layer.adds_input,
        "group_size": int(layer.is_depthwise),
        "act_layer": None,
    }


def _rounded(channels: int) -> int:
    return -(-channels // _CHANNEL_MULTIPLE) * _CHANNEL_MULTIPLE


def _chain(net: Any) -> list[Layer]:
    """The net up to its pooling. What this misreads is found when the features are compared."""
    if not isinstance(net, ResNet):
        return _plain_layers(net)
    blocks = [block for block in net.modules() if isinstance(block, BasicBlock | Bottleneck)]
    stem = _plain_layers(nn.Sequential(net.conv1, net.bn1, net.maxpool))
    return stem + [layer for block in blocks for layer in _with_shortcut(block)]


def _plain_layers(net: nn.Module) -> list[Layer]:
    """Each convolution, with the batch normalisation that follows it folded in."""
    layers: list[Layer] = []
    residual = {part for module in net.modules() if getattr(module, "adds_input", False) for part in module.children()}
    for module in net.modules():
        if isinstance(module, nn.Conv2d):
            layers.append(_as_layer(module)._replace(adds_input=module in residual))
        elif isinstance(module, nn.BatchNorm2d) and layers:
            layers[-1] = _folded(layers[-1], module)
        elif isinstance(module, nn.Linear | nn.MaxPool2d | nn.AvgPool2d):
            raise Inexpressible
    if not layers:
        raise Inexpressible
    return layers


def _as_layer(convolution: nn.Conv2d) -> Layer:
    weight, (height, width), (stride, across) = convolution.weight, convolution.kernel_size, convolution.stride
    if convolution.groups > 1 or height != width or stride != across or stride > 2:
        raise Inexpressible
    bias = weight.new_zeros(len(weight)) if convolution.bias is None else convolution.bias
    if height % 2:
        return Layer(weight, bias, stride)
    return Layer(F.pad(weight, (1, 0, 1, 0)), bias, stride, trims=1)


def _folded(layer: Layer, norm: Any) -> Layer:
    if norm.running_var is None or len(norm.running_var) != len(layer.bias):
        raise Inexpressible
    gain = (norm.weight if norm.affine else 1) / (norm.running_var + norm.eps).sqrt()
    bias = (layer.bias - norm.running_mean) * gain + (norm.bias if norm.affine else 0)
    return layer._replace(weight=layer.weight * gain[:, None, None, None], bias=bias)


def _with_shortcut(block: Any) -> list[Layer]:
    """The block's input, which is never negative, passes each ReLU beside the branch, and the last layer adds it."""
    if block.se is not None:
        raise Inexpressible
    first, *middle, last = _plain_layers(nn.Sequential(*(x for x in block.children() if x is not block.downsample)))
    copy = torch.eye(first.weight.shape[1])[:, :, None, None]
    shortcut = Layer(copy, torch.zeros(len(copy))) if block.downsample is None else _plain_layers(block.downsample)[0]

    def widened(weight: Tensor, like: Layer) -> Tensor:
        return F.pad(weight, [(like.weight.shape[-1] - weight.shape[-1]) // 2] * 4)

    layers = [Layer(torch.cat([first.weight, widened(copy, first)]), F.pad(first.bias, (0, len(copy))), first.stride)]
    for layer in middle:
        outputs, inputs = layer.weight.shape[:2]
        weight = F.pad(layer.weight, (0, 0, 0, 0, 0, len(copy), 0, len(copy)))
        weight[outputs:, inputs:] = widened(copy, layer)
        layers.append(Layer(weight, F.pad(layer.bias, (0, len(copy))), layer.stride))
    return [*layers, Layer(torch.cat([last.weight, widened(shortcut.weight, last)], 1), last.bias + shortcut.bias)]


def _on_cells(layers: list[Layer], channels: int, size: int) -> list[Layer]:
    """The same chain behind a stem of stride 2."""
    first, *rest = layers
    if rest and first.stride == 2 and first.weight.shape[-1] == 3:
        return layers
    strided = next((index for index, layer in enumerate(layers) if layer.stride == 2), None)
    if strided is None:
        raise Inexpressible
    # Pixels pass the stem's ReLU once with each sign.
    signed = first._replace(weight=torch.cat([first.weight, -first.weight], 1))
    result = _gathering_layers(channels)
    for layer in [signed, *rest][: strided + 1]:
        size -= layer.trims
        result.append(_lifted(layer, is_last_cell_half=size % 2 == 1))
    return result + layers[strided + 1 :]


def _gathering_layers(channels: int) -> list[Layer]:
    """A cell's channels are ordered by row, column and channel. Two more mark the last row and column of cells."""
    signs = torch.cat([torch.eye(channels), -torch.eye(channels)])
    gather = torch.zeros(2, 2, 2 * channels, channels, 3, 3)
    for row, column in product(range(2), repeat=2):
        gather[row, column, :, :, 1 + row, 1 + column] = signs
    width = 8 * channels
    constant = Layer(F.pad(gather.flatten(0, 2), (0, 0, 0, 0, 0, 0, 0, 1)), torch.eye(width + 1)[-1], stride=2)
    # The constant channel is 1 inside the image and 0 in the padding, so 1 less its next value finds the edge.
    mark = torch.zeros(width + 2, width + 1, 3, 3)
    mark[:width, :width, 1, 1] = torch.eye(width)
    mark[width, width, 2, 1] = mark[width + 1, width, 1, 2] = -1
    return [constant, Layer(mark, F.pad(torch.ones(2), (width, 0)))]


def _lifted(layer: Layer, *, is_last_cell_half: bool) -> Layer:
    """The layer as it acts on cells. One of stride 2 gives a value for each cell, and so ends their use."""
    outputs, inputs, side, _ = layer.weight.shape
    places, reach = 2 // layer.stride, (side // 2 + 1) // 2
    weight = torch.zeros(places, places, outputs, 2, 2, inputs, 2 * reach + 1, 2 * reach + 1)
    for row, column, down, across in product(range(places), range(places), range(side), range(side)):
        (cell_y, y), (cell_x, x) = divmod(row + down - side // 2, 2), divmod(column + across - side // 2, 2)
        weight[row, column, :, y, x, :, reach + cell_y, reach + cell_x] = layer.weight[:, :, down, across]
    weight = F.pad(weight.flatten(3, 5), (0, 0, 0, 0, 0, 2))
    if layer.stride == 2:
        return Layer(weight.flatten(0, 2), layer.bias)
    if is_last_cell_half:  # its second half lies outside the image, where the next layer must find zeros
        weight[1, :, :, -2, reach, reach] = weight[:, 1, :, -1, reach, reach] = _SILENCE
    weight = F.pad(weight.flatten(0, 2), (0, 0, 0, 0, 0, 0, 0, 2))
    if not layer.adds_input:
        weight[-2:, -2:, reach, reach] = torch.eye(2)
    return Layer(weight, F.pad(layer.bias.repeat(4), (0, 2)), adds_input=layer.adds_input)


def _pointwise(matrix: Tensor, bias: Tensor | None = None) -> Layer:
    return Layer(matrix[:, :, None, None], torch.zeros(len(matrix)) if bias is None else bias)


def _before_pooling(pool: LayoutPool, width: int, side: int) -> tuple[list[Layer], Tensor]:
    """Layers that add masked copies of the channels, and the matrix from their means to the pool's features."""
    patterns = pool.patterns(side, side, torch.device("cpu")) * side**2
    # A pattern is its lowest value everywhere, and a step up on each of a few masks.
    parts = [(row, value, pattern == value) for row, pattern in enumerate(patterns) for value in pattern.unique()[1:]]
    readout = F.pad(patterns.amin(1, keepdim=True), (0, len(parts)))
    if not parts:
        return [], torch.eye(width)

    count, centre = len(parts), side - 1
    constants = _pointwise(F.pad(torch.eye(width), (0, 0, 0, count)), F.pad(torch.ones(count), (width, 0)))
    kernels = torch.zeros(width + count, 1, 2 * side - 1, 2 * side - 1)
    kernels[:width, 0, centre, centre] = 1
    for index, (row, value, mask) in enumerate(parts):
        readout[row, 1 + index] = value - readout[row, 0]
        # A constant is 0 in the padding, so the taps above and to the left add up to a running sum of themselves.
        outside = F.pad((~mask).float().view(side, side), (1, 0, 1, 0))
        kernels[width + index, 0, :side, :side] = outside.diff(dim=0).diff(dim=1).flip(0, 1)
    masks = Layer(kernels, torch.zeros(width + count), is_depthwise=True)
    switches = F.pad(_SILENCE * torch.eye(count), (0, 0, 1, 0)).repeat_interleave(width, 0)
    copies = _pointwise(torch.cat([torch.eye(width).repeat(1 + count, 1), switches], 1))
    return [constants, masks, copies], torch.kron(readout, torch.eye(width))


def _after_pooling(encoder: Encoder, readout: Tensor) -> tuple[Layer, Layer]:
    """The pooled means are never negative, so with no head they pass the hidden layer unchanged."""
    head: list[Layer] = []
    for module in encoder.head.modules():
        if isinstance(module, nn.Linear):
            head.append(_pointwise(module.weight, module.bias))
        elif isinstance(module, nn.BatchNorm1d):
            head[-1] = _folded(head[-1], module)
    hidden, last = head or (_pointwise(torch.eye(readout.shape[1])), _pointwise(readout))
    inputs = hidden.weight.shape[1]
    if len(last.bias) != encoder.num_features or (head and inputs > len(readout)):
        raise Inexpressible
    if head:  # it may read the first features alone
        hidden = _pointwise(hidden.weight.flatten(1) @ readout[:inputs], hidden.bias)
    if encoder.whitening is not None:
        matrix = encoder.whitening.matrix.T
        last = _pointwise(matrix @ last.weight.flatten(1), matrix @ (last.bias - encoder.whitening.mean))
    return hidden, last
