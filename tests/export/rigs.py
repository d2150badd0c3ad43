"""A vehicle's cameras, which sway from frame to frame."""

import math

import torch

WIDTH, HEIGHT = 160, 96


def rig(frame, cameras=3):
    """[cameras, 4, 4], from metres around the vehicle to pixels. Neighbours' views overlap."""
    lens = torch.eye(4)
    lens[:2, :3] = torch.tensor([[40.0, 0, WIDTH / 2], [0, 40, HEIGHT / 2]])
    matrices = []
    for camera in range(cameras):
        yaw = 1.7 * camera + 0.61 * frame + 0.1
        cos, sin = math.cos(yaw), math.sin(yaw)
        pose = [[sin, -cos, 0, 0.3], [0, 0, -1, 1.5], [cos, sin, 0, 0.13 * frame], [0, 0, 0, 1]]
        matrices.append(lens @ torch.tensor(pose))
    return torch.stack(matrices)


def can_bus(frame):
    """Metres moved come first; the heading in radians and the turn in degrees last."""
    signals = torch.randn(18, generator=torch.Generator().manual_seed(frame))
    moves = [(2.0, 1.0), (0, 0), (-3.0, 0), (0, -2.5), (-1.0, -2.0), (-1.5, 2.0)]
    signals[:2] = torch.tensor(moves[frame % len(moves)])
    signals[-2:] = torch.tensor([0.9 * frame, 17.0 * (frame - 1)])
    return signals
