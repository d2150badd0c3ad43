"""Sparse4D's layer in small, with its names and arguments."""

import torch
from torch import nn

from . import rigs

CHANNELS, GROUPS, CAMERAS, POINTS = 32, 4, 3, 5
LEVELS = [(6, 10), (3, 5)]


class DeformableAggregationFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, mc_ms_feat, spatial_shape, scale_start_index, sampling_location, weights):
        raise NotImplementedError("needs the compiled extension")


def feature_maps_format(feature_maps, version):
    rows = torch.cat([each.flatten(3) for each in feature_maps], 3).transpose(2, 3)
    sizes = [each.shape[-2:] for each in feature_maps]
    shapes = torch.tensor(sizes if version == 2 else [sizes] * CAMERAS, dtype=torch.int64)
    areas = shapes[..., 0] * shapes[..., 1]
    starts = areas.flatten().cumsum(0).view_as(areas) - areas
    return rows if version == 2 else rows.flatten(1, 2), shapes, starts


class DeformableFeatureAggregation(nn.Module):
    """`form` is the Function's version, 2 or 3; "fallback"; or "gated", which is the fallback
    without the points that the authors' kernel drops.
    """

    def __init__(self, form):
        super().__init__()
        self.form = form
        self.spread = nn.Linear(CHANNELS, 3 * POINTS)
        self.weights_fc = nn.Linear(CHANNELS, CAMERAS * len(LEVELS) * POINTS * GROUPS)
        self.output_proj = nn.Linear(CHANNELS, CHANNELS, bias=False)
        self.on_samples, self.on_points, self.sampling = nn.Identity(), nn.Identity(), {}

    def forward(self, instance_feature, anchor, feature_maps, projection_mat, image_wh):
        n, a, _ = anchor.shape
        key_points = anchor[:, :, None] + self.spread(instance_feature).view(n, a, POINTS, 3)
        weights = self.weights_fc(instance_feature).view(n, a, -1, GROUPS).softmax(2)
        weights = weights.view(n, a, CAMERAS, len(LEVELS), POINTS, GROUPS)
        places = self.project_points(key_points, projection_mat, image_wh)
        if self.form == "gated":
            places = torch.where((places > 0) & (places < 1), places, -9)
        if self.form in ("fallback", "gated"):
            samples = self.on_samples(self.feature_sampling(feature_maps, places, **self.sampling))
            total = self.on_points(self.multi_view_level_fusion(samples, weights)).sum(dim=2)
        else:
            rest = places.permute(0, 2, 3, 1, 4), weights.permute(0, 1, 4, 2, 3, 5)
            rest = [each.flatten(1, 2) if self.form == 2 else each for each in rest]
            total = DeformableAggregationFunction.apply(*feature_maps, *rest)
            total = total.reshape(n, a, POINTS, -1).sum(2) if self.form == 2 else total
        return self.output_proj(total)

    @staticmethod
    def project_points(key_points, projection_mat, image_wh):
        points = torch.cat([key_points, torch.ones_like(key_points[..., :1])], -1)
        seen = (projection_mat[:, :, None, None] @ points[:, None, ..., None]).squeeze(-1)
        return seen[..., :2] / seen[..., 2:3].clamp(min=1e-5) / image_wh[:, :, None, None]

    @staticmethod
    def feature_sampling(feature_maps, places, **options):
        grid = (2 * places - 1).flatten(0, 1)
        levels = [nn.functional.grid_sample(m.flatten(0, 1), grid, **options) for m in feature_maps]
        shape = (*places.shape[:2], len(levels), CHANNELS, *places.shape[2:4])
        return torch.stack(levels, 1).reshape(shape).permute(0, 4, 1, 2, 5, 3)

    def multi_view_level_fusion(self, features, weights):
        grouped = features.reshape(*weights.shape, -1)
        return (weights[..., None] * grouped).sum(2).sum(2).flatten(3)


class Head(nn.Module):
    def __init__(self, form, layers=1):
        super().__init__()
        self.layers = nn.ModuleList(DeformableFeatureAggregation(form) for _ in range(layers))

    def forward(self, instance_feature, anchor, fine, coarse, projection_mat, image_wh):
        maps, form = [fine, coarse], self.layers[0].form
        maps = feature_maps_format(maps, form) if form in (2, 3) else maps
        for layer in self.layers:
            instance_feature = layer(instance_feature, anchor, maps, projection_mat, image_wh)
        return instance_feature

    def computing(self, form):
        for layer in self.layers:
            layer.form = form
        return self


def frame(number, batch=1, anchors=40, levels=LEVELS):
    """The anchors lie all around, so each is behind some camera."""
    return (
        torch.randn(batch, anchors, CHANNELS),
        torch.randn(batch, anchors, 3) * torch.tensor([8, 8, 2]),
        *(torch.randn(batch, CAMERAS, CHANNELS, *size) for size in levels),
        torch.stack([rigs.rig(number + image) for image in range(batch)]),
        torch.tensor([rigs.WIDTH, rigs.HEIGHT]).float().repeat(batch, CAMERAS, 1),
    )
