"""A small encoder with BEVFormer's names, arguments and habits: NumPy, nonzero and rotate."""

import numpy as np
import torch
from torch import nn
from torchvision.transforms.functional import rotate

from . import rigs

CHANNELS, HEADS, CAMERAS, HEIGHTS = 32, 2, 3, 4
ROWS, COLUMNS = 8, 10
LEVELS = [(6, 10), (3, 5)]
RANGE = [-15, -12, -2, 15, 12, 2]


def multi_scale_deformable_attn_pytorch(
    value, value_spatial_shapes, sampling_locations, attention_weights
):
    total, start = 0, 0
    for level, (h, w) in enumerate(value_spatial_shapes.tolist()):
        maps = value[:, start : start + h * w].permute(0, 2, 3, 1).flatten(0, 1)
        grid, weights = (
            each[:, :, :, level].transpose(1, 2).flatten(0, 1)
            for each in (2 * sampling_locations - 1, attention_weights)
        )
        samples = nn.functional.grid_sample(maps.unflatten(2, (h, w)), grid, align_corners=False)
        total, start = total + (samples * weights[:, None]).sum(-1), start + h * w
    return total.reshape(len(value), CHANNELS, -1).transpose(1, 2)


class TemporalSelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.offsets, self.weights = (nn.Linear(2 * CHANNELS, n * HEADS * 8) for n in (2, 1))
        self.value_proj, self.output_proj = (nn.Linear(CHANNELS, CHANNELS) for _ in range(2))

    def forward(self, query, value, reference_points):
        """`value` and `reference_points` hold each image's previous and present frame."""
        n, q, _ = query.shape
        both = torch.cat([value[:n], query], -1)
        offsets = self.offsets(both).view(n, q, HEADS, 2, 1, 4, 2).movedim(3, 1).flatten(0, 1)
        weights = self.weights(both).view(n, q, HEADS, 2, 1, 4).softmax(-1).movedim(3, 1)
        places = reference_points[:, :, None, None, None] + offsets / torch.tensor([COLUMNS, ROWS])
        attended = multi_scale_deformable_attn_pytorch(
            self.value_proj(value).view(2 * n, q, HEADS, -1),
            torch.tensor([[ROWS, COLUMNS]]),
            places,
            weights.flatten(0, 1),
        )
        return self.output_proj(attended.reshape(n, 2, q, -1).mean(1)) + query


class MSDeformableAttention3D(nn.Module):
    def __init__(self):
        super().__init__()
        self.offsets, self.weights = (nn.Linear(CHANNELS, n * HEADS * 16) for n in (2, 1))
        self.value_proj = nn.Linear(CHANNELS, CHANNELS)

    def forward(self, query, value=None, reference_points=None, spatial_shapes=None, **kwargs):
        n, q, _ = query.shape
        steps = self.offsets(query).view(n, q, HEADS, 2, 8, 2) / spatial_shapes.flip(1)[:, None]
        places = (
            steps.view(n, q, HEADS, 2, 2, HEIGHTS, 2) + reference_points[:, :, None, None, None]
        )
        return multi_scale_deformable_attn_pytorch(
            self.value_proj(value).view(n, value.shape[1], HEADS, -1),
            spatial_shapes,
            places.view(n, q, HEADS, 2, 8, 2),
            self.weights(query).view(n, q, HEADS, 16).softmax(-1).view(n, q, HEADS, 2, 8),
        )


class SpatialCrossAttention(nn.Module):
    """`habit` is upstream's "first" image, "each" image's own queries, or an "unknown" mean."""

    def __init__(self, habit):
        super().__init__()
        self.habit, self.num_cams = habit, CAMERAS
        self.deformable_attention = MSDeformableAttention3D()
        self.output_proj = nn.Linear(CHANNELS, CHANNELS)

    def forward(
        self, query, key, value, spatial_shapes=None, reference_points_cam=None, bev_mask=None
    ):
        total = torch.zeros_like(query)
        for image in range(len(query)):
            for camera in range(CAMERAS):
                mask = bev_mask[camera, image if self.habit == "each" else 0]
                rows = mask.sum(-1).nonzero().squeeze(-1)
                total[image, rows] += self.deformable_attention(
                    query=query[None, image, rows],
                    value=value[None, camera, :, image],
                    reference_points=reference_points_cam[camera, image, rows][None],
                    spatial_shapes=spatial_shapes,
                )[0]
        count = (bev_mask.sum(-1) > 0).sum(0).clamp(min=2 if self.habit == "unknown" else 1)
        return self.output_proj(total / count[..., None]) + query


class BEVFormerEncoder(nn.Module):
    def __init__(self, layers, habit, near):
        super().__init__()
        self.near = near
        self.temporal = nn.ModuleList(TemporalSelfAttention() for _ in range(layers))
        self.spatial = nn.ModuleList(SpatialCrossAttention(habit) for _ in range(layers))
        self.norm = nn.LayerNorm(CHANNELS)
        axes = [(torch.arange(size) + 0.5) / size for size in (HEIGHTS, ROWS, COLUMNS)]
        self.pillars = torch.stack(torch.meshgrid(*axes, indexing="ij")[::-1], -1).flatten(1, 2)

    def point_sampling(self, reference_points, pc_range, img_metas):
        matrices = reference_points.new_tensor(np.asarray([m["lidar2img"] for m in img_metas]))
        low, high = torch.tensor(pc_range).view(2, 3)
        points = nn.functional.pad(low + reference_points * (high - low), (0, 1), value=1)
        seen = torch.einsum("ncij,ndqj->cnqdi", matrices, points)
        height, width = img_metas[0]["img_shape"][0][:2]
        xy = seen[..., :2] / seen[..., 2:3].clamp(min=self.near) / torch.tensor([width, height])
        return xy, (seen[..., 2] > self.near) & (xy.amin(-1) > 0) & (xy.amax(-1) < 1)

    def forward(self, query, value, prev_bev, shift, img_metas):
        """`value` is [cameras, S, N, C]."""
        pillars = self.pillars.repeat(len(query), 1, 1, 1)
        places, mask = self.point_sampling(pillars, RANGE, img_metas)
        cells = pillars[:, 0, :, :2]
        history = torch.stack([prev_bev, query], 1).flatten(0, 1)
        cells = torch.stack([cells + shift[:, None], cells], 1).flatten(0, 1)
        for temporal, spatial in zip(self.temporal, self.spatial):
            query = temporal(query, history, cells)
            query = self.norm(spatial(query, value, value, torch.tensor(LEVELS), places, mask))
        return query


class Encoder(nn.Module):
    def __init__(self, layers=1, habit="first", near=1e-5):
        super().__init__()
        self.queries = nn.Parameter(torch.randn(ROWS * COLUMNS, CHANNELS))
        self.encoder = BEVFormerEncoder(layers, habit, near)

    def forward(self, features, lidar2img, shift, prev_bev):
        metas = [metas_of(rig) for rig in lidar2img]
        return self.encode(self.queries[None], features, prev_bev, shift, metas)

    def encode(self, queries, features, prev_bev, shift, metas):
        queries = queries.expand(len(metas), -1, -1)
        return self.encoder(queries, features.permute(1, 2, 0, 3), prev_bev, shift, metas)


class PerceptionTransformer(Encoder):
    """Also aligns the previous frame, by the vehicle's motion."""

    def __init__(self, layers=1, **rotation):
        super().__init__(layers)
        self.rotation = {"center": [4, 3], **rotation}
        self.can_bus_mlp = nn.Linear(18, CHANNELS)

    def forward(self, features, img_metas, prev_bev):
        dx, dy = (np.array([each["can_bus"][axis] for each in img_metas]) for axis in (0, 1))
        bearing = np.array([each["can_bus"][-2] for each in img_metas]) - np.arctan2(dy, dx)
        way = np.sqrt(dx**2 + dy**2)
        shift = features.new_tensor([way * np.sin(bearing) / 30, way * np.cos(bearing) / 24]).t()
        prev_bev = prev_bev.permute(1, 0, 2)
        for image, each in enumerate(img_metas):
            planes = prev_bev[:, image].reshape(ROWS, COLUMNS, -1).permute(2, 0, 1)
            prev_bev[:, image] = rotate(planes, each["can_bus"][-1], **self.rotation).flatten(1).t()
        signals = self.can_bus_mlp(features.new_tensor([each["can_bus"] for each in img_metas]))
        queries = self.queries + signals[:, None]
        return self.encode(queries, features, prev_bev.permute(1, 0, 2), shift, img_metas)


def metas_of(lidar2img, **more):
    return {"lidar2img": lidar2img, "img_shape": [(rigs.HEIGHT, rigs.WIDTH, 3)] * CAMERAS, **more}


def features(batch=1):
    return torch.randn(batch, CAMERAS, sum(h * w for h, w in LEVELS), CHANNELS)


def state(batch=1):
    return torch.randn(batch, ROWS * COLUMNS, CHANNELS)


def frame(number, batch=1):
    """Encoder's inputs but the state. Each image of a batch has a rig of its own."""
    rig = torch.stack([rigs.rig(number + 2 * image) for image in range(batch)])
    return features(batch), rig, 0.1 * torch.randn(batch, 2)


def moving_frame(number):
    """PerceptionTransformer's, with metas as the data loader gives them."""
    metas = metas_of(
        rigs.rig(number).double().numpy(), can_bus=rigs.can_bus(number).double().numpy()
    )
    return features(), [metas]
