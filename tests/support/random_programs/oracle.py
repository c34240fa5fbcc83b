"""gradloom's function names on PyTorch's float64 tensors."""

import torch
import torch.nn.functional as F

MARGIN = 4e-6


class NearKink(Exception):
    """Rounding to float32 could take another branch here, so the data proves nothing."""


def _keep_clear(distances, zero_is_safe=True):
    distances = distances.detach().abs()
    if distances.is_floating_point() and ((distances < MARGIN) & ((distances > 0) | (not zero_is_safe))).any():
        raise NearKink


def _at_zero(function):
    def checked(x, *arguments):
        _keep_clear(x)
        return function(x, *arguments)

    return checked


def _at_ties(function):
    def checked(x, y):
        _keep_clear(x - y, zero_is_safe=False)
        return function(x, torch.as_tensor(y))

    return checked


def _extreme(function, sign):
    def checked(x, axis, keepdims=False):
        _keep_clear(x - sign * (sign * x).amax(axis, True))
        return function(x, axis, keepdims)

    return checked


def _max_pool2d(x, kernel, stride, padding):
    pooled = F.max_pool2d(x, kernel, stride, padding)
    windows = F.pad(x.detach(), [padding] * 4, value=-1e9).unfold(2, kernel, stride).unfold(3, kernel, stride)
    _keep_clear(windows - pooled[..., None, None])
    return pooled


def _astype(x, dtype):
    cast = x.to(getattr(torch, dtype))
    return x.double() if dtype == "float32" else cast.double() if cast.is_floating_point() else cast


def _clip(x, low, high):
    _keep_clear(torch.stack([x - low, x - high]), zero_is_safe=False)
    return x.clip(low, high)


class TorchAsGradloom:
    relu, abs, leaky_relu = map(staticmethod, map(_at_zero, (torch.relu, torch.abs, F.leaky_relu)))
    maximum, minimum, less = map(staticmethod, map(_at_ties, (torch.maximum, torch.minimum, torch.lt)))
    max, min = staticmethod(_extreme(torch.amax, 1)), staticmethod(_extreme(torch.amin, -1))
    max_pool2d, astype, clip = map(staticmethod, (_max_pool2d, _astype, _clip))
    permute_dims, cumulative_sum = staticmethod(torch.permute), staticmethod(torch.cumsum)
    stop_gradient, expand_dims = staticmethod(torch.detach), staticmethod(torch.unsqueeze)

    def __getattr__(self, name):
        return getattr(F, name, None) or getattr(torch, name)

    def take(self, x, indices, axis):
        return x[(slice(None),) * axis + (torch.tensor(indices, dtype=torch.int64),)]

    def pad(self, x, widths):
        return F.pad(x, [width for pair in reversed(widths) for width in pair])

    def var(self, x, axis, keepdims):
        return x.var(axis, keepdim=keepdims, correction=0)


def evaluate(lines, library, values):
    """Runs lines of `name = expression`, and gives all values by name."""
    values = dict(values)
    exec("\n".join(lines), {"gl": library}, values)
    return values
