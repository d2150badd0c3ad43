"""Attention and deformable convolution in PyTorch, in the ways that projects write them out."""

from functools import partial

import torch
from torch import nn
from torch.nn import functional


def pixels(maps, grid, align_corners=False):
    height, width = maps.shape[2:]
    if align_corners:
        return (grid[..., 0] + 1) / 2 * (width - 1), (grid[..., 1] + 1) / 2 * (height - 1)
    return ((grid[..., 0] + 1) * width - 1) / 2, ((grid[..., 1] + 1) * height - 1) / 2


def corners(x, y):
    left, top = x.floor(), y.floor()
    columns = (left, left + 1 - x), (left + 1, x - left)
    rows = (top, top + 1 - y), (top + 1, y - top)
    return [(column, row, a * b) for column, a in columns for row, b in rows]


def pick(maps, index):
    """[B, D, Q, P] from maps [B, D, H, W] and flat indices [B, Q, P]."""
    flat = index.long().flatten(1)[:, None].expand(-1, maps.shape[1], -1)
    return maps.flatten(2).gather(2, flat).reshape(-1, maps.shape[1], *index.shape[1:])


def padded(maps, grid, align_corners=False, mode="constant"):
    """A ring of zeros, onto which the corners are clamped."""
    ring = functional.pad(maps, [1] * 4, mode)
    height, width = ring.shape[2:]
    return sum(
        pick(ring, (y + 1).clamp(0, height - 1) * width + (x + 1).clamp(0, width - 1)) * w[:, None]
        for x, y, w in corners(*pixels(maps, grid, align_corners))
    )


def masked(maps, grid, reach=0):
    """Corners are clamped onto the map and masked. With `reach`, the mask is wrong on one side."""
    height, width = maps.shape[2:]
    total = 0
    for x, y, weight in corners(*pixels(maps, grid)):
        inside = (x >= 0) & (x <= width - 1) & (y >= 0) & (y < height + reach)
        samples = pick(maps, y.clamp(0, height - 1) * width + x.clamp(0, width - 1))
        total = total + samples * inside[:, None] * weight[:, None]
    return total


def indexed(maps, grid):
    """Channels last, with an index for each axis, and both coordinates rounded at once."""
    height, width = (int(size) for size in maps.shape[2:])
    place = (grid + 1) * torch.tensor([width / 2, height / 2]) - 0.5
    first = place.floor()
    right, down = (place - first)[..., None].unbind(3)
    ring = functional.pad(maps, [1] * 4).permute(0, 2, 3, 1)
    image = torch.arange(maps.shape[0])[:, None, None]

    def line(dy):
        y = (first[..., 1] + dy).clamp(0, height + 1).long()
        a, b = (ring[image, y, (first[..., 0] + dx).clamp(0, width + 1).long()] for dx in (1, 2))
        return a + (b - a) * right

    return (line(1) * (1 - down) + line(2) * down).permute(0, 3, 1, 2)


def nearest(maps, grid, one_limit=False):
    """`discrete` sampling, of locations. Its authors clamp both axes to the height."""
    height, width = (int(size) for size in maps.shape[2:])
    place = (grid * torch.tensor([width, height]) + 0.5).long()
    x = place[..., 0].clamp(0, (height if one_limit else width) - 1)
    image = torch.arange(maps.shape[0])[:, None, None]
    return maps[image, :, place[..., 1].clamp(0, height - 1), x].permute(0, 3, 1, 2)


def by_level(sample, value, sizes, locations, weights, points, is_grid=True):
    """The usual formulation, with `sample` in place of grid_sample."""
    _, _, heads, size = value.shape
    levels = value.permute(0, 2, 3, 1).flatten(0, 1).split([h * w for h, w in sizes], 2)
    grids = (2 * locations - 1 if is_grid else locations).transpose(1, 2).flatten(0, 1)
    samples = [
        sample(level.reshape(-1, size, h, w), grid)
        for level, (h, w), grid in zip(levels, sizes, grids.split(points, 2))
    ]
    total = (torch.cat(samples, 3) * weights.transpose(1, 2).flatten(0, 1)[:, None]).sum(3)
    return total.reshape(-1, heads * size, weights.shape[1]).transpose(1, 2)


def at_once(value, sizes, locations, weights, points):
    """One gather for all levels and corners, and a matrix product for the sum."""
    starts = [sum(h * w for h, w in sizes[:level]) for level in range(len(sizes))]
    table = [
        [int(h), int(w), int(s)] for (h, w), s, n in zip(sizes, starts, points) for _ in "." * n
    ]
    height, width, start = torch.tensor(table).float().T
    indices, factors = [], []
    for x, y, w in corners(locations[..., 0] * width - 0.5, locations[..., 1] * height - 0.5):
        inside = (x > -1) & (x < width) & (y > -1) & (y < height)
        indices.append(((start + y * width + x) * inside).long())
        factors.append(w * inside * weights)
    index = torch.cat(indices, 3).transpose(1, 2)
    flat = index.flatten(2)[..., None].expand(-1, -1, -1, value.shape[3])
    samples = value.transpose(1, 2).gather(2, flat).reshape(*index.shape, -1)
    return (
        (torch.cat(factors, 3).transpose(1, 2)[:, :, :, None] @ samples).transpose(1, 2).flatten(2)
    )


def summed_by_level(value, sizes, locations, weights, points):
    """Never transposed: each corner is weighted and summed by itself."""
    total, batch, heads, size = 0, value.shape[0], *value.shape[2:]
    parts = value.split([h * w for h, w in sizes], 1), locations.split(points, 3)
    for (h, w), level, place, weight in zip(sizes, *parts, weights.split(points, 3)):
        for x, y, share in corners(place[..., 0] * w - 0.5, place[..., 1] * h - 0.5):
            inside = (x > -1) & (x < w) & (y > -1) & (y < h)
            index = (y.clamp(0, h - 1) * w + x.clamp(0, w - 1)).long().transpose(2, 3)
            samples = level.gather(1, index.reshape(batch, -1, heads, 1).expand(-1, -1, -1, size))
            factor = (share * inside * weight).transpose(2, 3)[..., None]
            total = total + (samples.reshape(*index.shape, size) * factor).sum(2)
    return total.flatten(2)


CORES = {
    "padded": partial(by_level, padded),
    "masked": partial(by_level, masked),
    "indexed": partial(by_level, indexed),
    "at once": at_once,
    "summed by level": summed_by_level,
    "discrete": partial(by_level, nearest, is_grid=False),
    "discrete, one limit": partial(by_level, partial(nearest, one_limit=True), is_grid=False),
    "align_corners": partial(by_level, partial(padded, align_corners=True)),
    "border": partial(by_level, partial(padded, mode="replicate")),
    "one border": partial(by_level, partial(masked, reach=1)),
}


class Attention(nn.Module):
    """Queries with reference boxes, over two feature maps. The offsets reach past the maps."""

    def __init__(self, core, points=(2, 3)):
        super().__init__()
        self.core, self.points = core, list(points)
        self.value, self.output = nn.Linear(8, 8), nn.Linear(8, 3)
        self.offsets, self.logits = nn.Linear(8, 4 * sum(points)), nn.Linear(8, 2 * sum(points))

    def forward(self, fine, coarse, queries, boxes):
        value = self.value(torch.cat([fine.flatten(2), coarse.flatten(2)], 2).transpose(1, 2))
        rows = *queries.shape[:2], 2, sum(self.points)
        scales = torch.tensor([[4 / count] for count in self.points for _ in range(count)])
        boxes = boxes[:, :, None, None]
        steps = self.offsets(queries).reshape(*rows, 2) * scales * boxes[..., 2:]
        weights = self.logits(queries).reshape(rows).softmax(3)
        value, sizes = value.reshape(rows[0], -1, 2, 4), [fine.shape[2:], coarse.shape[2:]]
        return self.output(self.core(value, sizes, boxes[..., :2] + steps, weights, self.points))


def attention_inputs(batch=2, queries=7, sizes=((6, 9), (3, 4))):
    return {
        "fine": torch.randn(batch, 8, *sizes[0]),
        "coarse": torch.randn(batch, 8, *sizes[1]),
        "queries": torch.randn(batch, queries, 8),
        "boxes": torch.rand(batch, queries, 4),
    }


def grid_sample(maps, grid):
    return functional.grid_sample(maps, grid, align_corners=False)


class Sampled(nn.Module):
    """Samples each pixel's `taps` neighbours with `sample`, and gives `finish` [N, C, K, H, W]."""

    def __init__(self, sample, finish, taps=9, stride=1):
        super().__init__()
        self.sample, self.finish, self.taps = sample, finish, taps
        self.offsets = nn.Conv2d(4, 3 * taps, 3, stride, 1)
        self.weight = nn.Parameter(torch.randn(5, 4, 3, 3))

    def forward(self, x):
        moved, mask = self.offsets(x).split([2 * self.taps, self.taps], 1)
        batch, _, height, width = moved.shape
        lattice = torch.stack(torch.meshgrid(*map(torch.arange, (width, height)), indexing="xy"), 2)
        place = moved.reshape(batch, -1, 2, height, width).permute(0, 1, 3, 4, 2) + lattice
        samples = self.sample(x, place.flatten(2, 3) / 4 - 1).unflatten(3, (height, width))
        return self.finish(samples * mask.sigmoid()[:, None], self.weight)
