"""Small modules, each of which shows one operator or one way of writing a network. All take 3×9×10 images."""

import math

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

SHAPE, CLASSES, WIDTH = (3, 9, 10), 5, 8


class Around(nn.Module):
    """A conv, then `middle(x, *parts)`, then a linear layer on all that it gives."""

    def __init__(self, middle, *parts):
        super().__init__()
        self.stem, self.middle = nn.Conv2d(SHAPE[0], WIDTH, 1), middle
        self.parts = nn.ModuleList(part for part in parts if isinstance(part, nn.Module))
        self.loose = nn.ParameterList(part for part in parts if isinstance(part, nn.Parameter))
        self.head = nn.Identity()
        with torch.no_grad():
            self.head = nn.Linear(self.eval()(torch.randn(2, *SHAPE)).shape[1], CLASSES)
        self.train()

    def forward(self, x):
        return self.head(self.middle(self.stem(x), *self.parts, *self.loose).reshape(x.size(0), -1))


def loose(*shape):
    return nn.Parameter(torch.rand(shape) + 0.5)


def conv(kernel=3, into=WIDTH, **keys):
    return nn.Conv2d(WIDTH, into, kernel, **{"padding": kernel // 2} | keys)


def call(x, part):
    return part(x)


class FrozenNorm(nn.Module):
    """Statistics and gains that are all buffers, folded as the module runs."""

    def __init__(self):
        super().__init__()
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(name, torch.rand(WIDTH) + 0.5)

    def forward(self, x):
        gain = self.weight.reshape(1, -1, 1, 1) * (self.running_var.reshape(1, -1, 1, 1) + 1e-5).rsqrt()
        return x * gain + (self.bias.reshape(1, -1, 1, 1) - self.running_mean.reshape(1, -1, 1, 1) * gain)


class Blur(nn.Module):
    def __init__(self):
        super().__init__()
        taps = torch.tensor([1.0, 2, 1])
        self.register_buffer("taps", (taps[:, None] * taps / 16)[None, None], persistent=False)

    def forward(self, x):
        return F.conv2d(F.pad(x, [1] * 4, "reflect"), self.taps.expand(WIDTH, -1, -1, -1), stride=2, groups=WIDTH)


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(context, slope):
        (x,) = context.saved_tensors
        return slope * x.sigmoid() * (1 + x * (1 - x.sigmoid()))


def in_place(x, layer):
    y = layer(x)
    alias = y.flatten(2)
    y += x
    y.relu_()
    return alias * y.flatten(2)


def into_a_slice(x, layer):
    y = layer(x)
    y[:, :3] += x[:, 5:]
    return y


def without_gradient(x, layer):
    with torch.no_grad():
        gate = x.sigmoid()
    return layer(x) * gate + x.detach()


def tied():
    first, second = conv(), conv(dilation=2, padding=2)
    second.weight = first.weight
    return Around(lambda x, a, b: b(a(x).tanh()), first, second)


def partly_frozen():
    module = Around(lambda x, a, b: b(a(x)), conv(), nn.BatchNorm2d(WIDTH))
    module.parts[0].weight.requires_grad = module.parts[1].bias.requires_grad = False
    return module


def shuffle_and_split(x, layer):
    n, c, h, w = x.shape
    left, right = x.view(n, 2, c // 2, h, w).transpose(1, 2).contiguous().view(n, c, h, w).chunk(2, 1)
    return torch.cat([left, layer(right)], 1)


def split_attention(x, gate):
    n, c, h, w = x.shape
    halves = x.reshape(n, 2, c // 2, h, w)
    shares = gate(halves.sum(1).mean((2, 3), keepdim=True)).view(n, 2, c // 2, 1, 1).softmax(1)
    return (halves * shares).sum(1)


def coordinate_attention(x, layer):
    both = layer(torch.cat([x.mean(3, keepdim=True), x.mean(2, keepdim=True).transpose(2, 3)], 2))
    rows, columns = both.split(x.shape[2:], 2)
    return x * rows.sigmoid() * columns.transpose(2, 3).sigmoid()


def norm_by_hand(x, weight):
    mean = x.mean(1, keepdim=True)
    return weight[:, None, None] * (x - mean) / torch.sqrt((x - mean).pow(2).mean(1, keepdim=True) + 1e-6)


def response_norm(x, gain):
    lengths = x.norm(p=2, dim=(2, 3), keepdim=True)
    return x + gain.view(1, -1, 1, 1) * x * (lengths / (lengths.mean(1, keepdim=True) + 1e-6))


def channels_last_block(x, norm, first, second, scale):
    return x + (second(F.gelu(first(norm(x.permute(0, 2, 3, 1))))) * scale).permute(0, 3, 1, 2)


def _layers(**layers):
    return {name: lambda make=make: Around(call, make()) for name, make in layers.items()}


def _functions(**functions):
    return {name: lambda function=function: Around(function) for name, function in functions.items()}


_PLAIN = """
    relu relu6 leaky_relu silu gelu mish hardswish hardsigmoid hardtanh
    elu selu celu softplus softsign logsigmoid sigmoid tanh
"""
ACTIVATIONS = _functions(
    **{name: lambda x, name=name: getattr(F, name)(3 * x) for name in _PLAIN.split()},
    gelu_tanh=lambda x: F.gelu(3 * x, approximate="tanh"),
    glu=lambda x: F.glu(x, 1),
    clamp=lambda x: x.clamp(-0.5, 0.4) + x.clamp(min=0.1) + x.clamp_max(math.inf),
    whole_powers=lambda x: x**0 + x.tanh() ** 17 + x.tanh() ** 18,
    arithmetic=lambda x: (1 - x) ** 2 / (2 + x.abs()) - torch.add(x, x.exp(), alpha=0.5) + (x * x + 1) ** -1.5,
    where=lambda x: torch.where(x > 0.2, x * 2, -x) + (x <= 0).float() * x + torch.maximum(x, x * x),
) | _layers(prelu=nn.PReLU, prelu_by_channel=lambda: nn.PReLU(WIDTH))

NORMS = _layers(
    batch_norm=lambda: nn.BatchNorm2d(WIDTH, eps=1e-2, momentum=0.3),
    batch_norm_without_affine=lambda: nn.BatchNorm2d(WIDTH, affine=False),
    batch_norm_without_statistics=lambda: nn.BatchNorm2d(WIDTH, track_running_stats=False),
    batch_norm_without_momentum=lambda: nn.BatchNorm2d(WIDTH, momentum=None),
    batch_norm_of_features=lambda: nn.Sequential(nn.MaxPool2d(4), nn.Flatten(), nn.BatchNorm1d(4 * WIDTH)),
    frozen_batch_norm=FrozenNorm,
    instance_norm=lambda: nn.InstanceNorm2d(WIDTH, affine=True),
    group_norm=lambda: nn.GroupNorm(2, WIDTH),
    layer_norm_of_maps=lambda: nn.LayerNorm((WIDTH, *SHAPE[1:]), elementwise_affine=False),
) | {
    "layer_norm_by_hand": lambda: Around(norm_by_hand, loose(WIDTH)),
    "response_norm": lambda: Around(response_norm, loose(WIDTH)),
    "rms_norm": lambda: Around(lambda x, norm: norm(x.permute(0, 2, 3, 1)), nn.RMSNorm(WIDTH, eps=1e-6)),
    "variance": lambda: Around(lambda x: x / x.std((2, 3), keepdim=True) + x.var(1, keepdim=True, unbiased=False)),
}

WINDOWS = _layers(
    conv_same=lambda: nn.Conv2d(WIDTH, 4, (2, 4), padding="same"),
    conv_uneven=lambda: nn.Sequential(nn.ZeroPad2d((0, 1, 1, 2)), conv(stride=2, padding=0)),
    conv_reflect=lambda: conv(padding_mode="reflect"),
    conv_replicate=lambda: conv(5, padding_mode="replicate"),
    conv_circular=lambda: conv(padding_mode="circular"),
    depthwise_7=lambda: conv(7, groups=WIDTH),
    depthwise_dilated=lambda: conv(groups=WIDTH, dilation=3, padding=3),
    conv_transpose=lambda: nn.ConvTranspose2d(WIDTH, 4, 3, 2, 1, output_padding=1, groups=2),
    blur=Blur,
    max_pool_ceil=lambda: nn.MaxPool2d(3, 2, ceil_mode=True),
    avg_pool_ceil=lambda: nn.AvgPool2d(3, 2, 1, ceil_mode=True),
    avg_pool_without_padding=lambda: nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
    adaptive_7_to_3=lambda: nn.Sequential(nn.MaxPool2d((3, 4), 1), nn.AdaptiveAvgPool2d(3)),
    adaptive_2_to_7=lambda: nn.Sequential(nn.AvgPool2d(4), nn.AdaptiveAvgPool2d(7)),
    adaptive_max=lambda: nn.AdaptiveMaxPool2d((4, 3)),
    global_max=lambda: nn.AdaptiveMaxPool2d(1),
    pixel_shuffle=lambda: nn.PixelShuffle(2),
) | _functions(
    max_pool_same=lambda x: F.max_pool2d(F.pad(x, (0, 1, 1, 1), value=-math.inf), 3, 2),
    pad_with_value=lambda x: F.pad(x, (1, -2, 0, 3), value=0.5),
    pad_channels=lambda x: F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 2, 3)),
    nearest=lambda x: F.interpolate(x, scale_factor=1.5),
    nearest_to_size=lambda x: F.interpolate(x, (14, 7)),
    nearest_exact=lambda x: F.interpolate(x, (14, 7), mode="nearest-exact"),
    bilinear=lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"),
    bilinear_to_size=lambda x: F.interpolate(x, (5, 23), mode="bilinear"),
    align_corners=lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear", align_corners=True),
    bicubic=lambda x: F.interpolate(x, (13, 7), mode="bicubic"),
)

STRUCTURES = _functions(
    flatten_channels_last=lambda x: x.permute(0, 2, 3, 1).relu(),
    crop=lambda x: x[:, 1:6, 2:-1, 1::3],
    pick_channels=lambda x: x[:, [3, 0, 1, 7]],
    repeat_a_channel=lambda x: x[:, :1].expand(-1, 3, -1, -1).tanh(),
    roll=lambda x: x.roll((2, -3), (2, 3)),
    space_to_depth=lambda x: F.pixel_unshuffle(x[:, :, 1:], 2),
    stack_and_sum=lambda x: torch.stack([x, x.relu(), x * x]).sum(0),
    expand_and_join=lambda x: torch.cat([x, x.mean((2, 3), keepdim=True).expand_as(x)], 1),
    softmax_of_pixels=lambda x: x.flatten(2).softmax(2).view_as(x) * x,
    into_zeros=lambda x: torch.zeros_like(x).add_(x).relu_() + x,
    own_backward=Swish.apply,
) | {
    "in_place": lambda: Around(in_place, conv()),
    "into_a_slice": lambda: Around(into_a_slice, conv()),
    "without_gradient": lambda: Around(without_gradient, conv()),
    "called_twice": lambda: Around(lambda x, a: a(a(x).relu()), nn.Sequential(conv(), nn.BatchNorm2d(WIDTH))),
    "tied": tied,
    "checkpointed": lambda: Around(lambda x, layer: checkpoint(layer, x, use_reentrant=False), conv()),
    "unused": lambda: Around(lambda x, used, *unused: used(x), conv(), conv(), nn.BatchNorm2d(WIDTH), loose(3)),
    "partly_frozen": partly_frozen,
    "layer_scale": lambda: Around(
        lambda x, scale, gain: x * scale + (1 + gain) * x.tanh(), loose(WIDTH, 1, 1), loose()
    ),
    "squeeze_and_excite": lambda: Around(
        lambda x, gate: x * gate(x.mean((2, 3))).sigmoid().view(len(x), -1, 1, 1), nn.Linear(WIDTH, WIDTH)
    ),
    "channel_attention": lambda: Around(
        lambda x, gate: x * gate(x.mean((2, 3))[:, None]).sigmoid().view(len(x), -1, 1, 1).expand_as(x),
        nn.Conv1d(1, 1, 3, padding=1, bias=False),
    ),
    "spatial_attention": lambda: Around(
        lambda x, gate: x * gate(torch.cat([x.mean(1, keepdim=True), x.max(1, keepdim=True)[0]], 1)).sigmoid(),
        nn.Conv2d(2, 1, 3, padding=1),
    ),
    "split_attention": lambda: Around(split_attention, nn.Conv2d(WIDTH // 2, WIDTH, 1)),
    "coordinate_attention": lambda: Around(coordinate_attention, conv(1)),
    "shuffle_and_split": lambda: Around(shuffle_and_split, nn.Conv2d(WIDTH // 2, 3, 1)),
    "channels_last_block": lambda: Around(
        channels_last_block, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 12), nn.Linear(12, WIDTH), loose(WIDTH)
    ),
    "tokens": lambda: Around(
        lambda x, norm, layer: layer(norm(x.flatten(2).transpose(1, 2))).mean(1),
        nn.LayerNorm(WIDTH),
        nn.Linear(WIDTH, 6),
    ),
    "gated_tokens": lambda: Around(lambda x: F.glu(x.flatten(2).transpose(1, 2))),
    "matrix": lambda: Around(lambda x, matrix: x.mean((2, 3)) @ matrix, loose(WIDTH, 6)),
}

MODULES = ACTIVATIONS | NORMS | WINDOWS | STRUCTURES


def make(name):
    """No tensor of it starts at a value, such as 0 or 1, that could hide a mistake."""
    torch.manual_seed(0)
    module = MODULES[name]()
    for tensor in module.state_dict().values():
        if tensor.ndim == 1:
            tensor += torch.rand_like(tensor) * 0.3
    return module
