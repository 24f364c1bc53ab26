"""Computer vision that asks where things are."""

from functools import partial

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor, nn
from torch.nn import functional as F

from lhopt_env.tasks.rows import on_rows, tensor
from lhopt_env.tasks.suites.wild.shared import generator, recorded
from lhopt_env.tasks.task import Task

FOCAL_LENGTH = 500.0


class Reconstruction(nn.Module):
    """Bundle adjustment (Triggs et al. 2000): cameras and points, under Huber's loss of the errors in pixels.

    A camera has a quaternion with its real part last, a translation, a focal length and a radial distortion. The poses
    and the points start from a rough estimate, and the lenses from their nominal values.
    """

    def __init__(self, quaternions: Tensor, translations: Tensor, points: Tensor) -> None:
        super().__init__()
        self.quaternions, self.translations = nn.Parameter(quaternions.clone()), nn.Parameter(translations.clone())
        self.log_zoom, self.distortion = (nn.Parameter(torch.zeros(len(quaternions), 1)) for _ in range(2))
        self.points = nn.Parameter(points.clone())

    def project(self, cameras: Tensor, points: Tensor) -> Tensor:
        """`[sightings, 2]` pixels from the centre, for each pair of a camera's and a point's index."""
        table = torch.cat([F.normalize(self.quaternions), self.translations, self.log_zoom.exp(), self.distortion], 1)
        axis, real, translation, zoom, distortion = table.index_select(0, cameras).split([3, 1, 3, 1, 1], dim=1)
        places = self.points.index_select(0, points)
        turn = 2 * axis.cross(places, dim=1)
        across, depth = (places + real * turn + axis.cross(turn, dim=1) + translation).split([2, 1], dim=1)
        flat = across / depth
        return FOCAL_LENGTH * zoom * (1 + distortion * flat.square().sum(1, keepdim=True)) * flat

    def forward(self, cameras: Tensor, points: Tensor, pixels: Tensor) -> Tensor:
        return F.huber_loss(self.project(cameras, points), pixels)


def bundle_adjustment() -> Task:
    """Cameras on all sides of a cloud of points. Each sees half of them, and one match in 200 is far off."""
    rng, views, size = generator(25), 64, 1000
    quaternions, places = rng.randn(views, 4), rng.uniform(-1, 1, (size, 3))
    quaternions /= np.linalg.norm(quaternions, axis=1, keepdims=True)
    translations = rng.uniform([-0.5, -0.5, 3], [0.5, 0.5, 6], (views, 3))
    focal_lengths, distortions = FOCAL_LENGTH * rng.uniform(0.8, 1.25, (views, 1)), rng.uniform(-0.2, 0.1, (views, 1))
    cameras, points = np.divmod(rng.permutation(views * size)[::2], size)
    seen = Rotation.from_quat(quaternions[cameras]).apply(places[points]) + translations[cameras]
    flat = seen[:, :2] / seen[:, 2:]
    pixels = focal_lengths[cameras] * (1 + distortions[cameras] * np.square(flat).sum(1, keepdims=True)) * flat
    pixels += np.where(rng.rand(len(flat), 1) < 0.005, 10, 0.3) * rng.randn(*flat.shape)
    rough = (tensor(recorded(part + 0.1 * rng.randn(*part.shape))) for part in (quaternions, translations, places))
    model = partial(Reconstruction, *rough)
    return on_rows(model, cameras, points, recorded(pixels), held=4096, batch_size=512, steps=380)


class UNet(nn.Module):
    """Ronneberger et al. (2015) with one level, under the cross-entropy plus the Dice loss (Milletari et al. 2016)."""

    def __init__(self, width: int = 8) -> None:
        super().__init__()
        self.encoder, self.bottom = self.block(1, width), self.block(width, 2 * width)
        self.up, self.decoder = nn.ConvTranspose2d(2 * width, width, 2, stride=2), self.block(2 * width, width)
        self.head = nn.Conv2d(width, 3, 1)

    @staticmethod
    def block(fan_in: int, fan_out: int) -> nn.Module:
        convolution = nn.Conv2d(fan_in, fan_out, 3, padding=1, bias=False)
        nn.init.kaiming_normal_(convolution.weight, nonlinearity="relu")
        return nn.Sequential(convolution, nn.BatchNorm2d(fan_out), nn.ReLU())

    def forward(self, images: Tensor, masks: Tensor) -> Tensor:
        fine = self.encoder(images)
        coarse = self.up(self.bottom(F.max_pool2d(fine, 2)))
        log_chances = self.head(self.decoder(torch.cat([fine, coarse], dim=1))).log_softmax(1)
        chances, true = log_chances.exp(), torch.zeros_like(log_chances).scatter(1, masks[:, None], 1)
        dice = (2 * (chances * true).sum((0, 2, 3)) + 1) / ((chances + true).sum((0, 2, 3)) + 1)
        return F.nll_loss(log_chances, masks) + 1 - dice.mean()


def segmentation() -> Task:
    """Noisy pictures of two cells, unevenly lit. A pixel is of the background, of a cell's border or of its inside."""
    rng, size, side = generator(26), 5000, 12
    rows, columns = np.arange(side)[:, None], np.arange(side)
    down, across = rng.uniform(1, side - 2, (2, 2, size, 1, 1))
    radii = rng.uniform(2, 4, (2, size, 1, 1))
    depth = (radii - np.sqrt((rows - down) ** 2 + (columns - across) ** 2)).max(0)
    light, slope = rng.uniform(0.7, 1.5, (size, 1, 1)), rng.uniform(-0.5, 0.5, (size, 1, 1))
    images = light * np.tanh(depth) + slope * (2 * columns / side - 1) + 0.3 * rng.randn(size, side, side)
    masks = np.digitize(depth, [0, 1])
    return on_rows(UNet, recorded(images[:, None]), masks, held=512, batch_size=6, steps=140, held_batch_size=64)
