"""Batched rendering of print layers as photographs. Everything here differs between the two images and is no defect."""

import io
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

from .assets import Assets
from .layers import AMBIGUOUS, HEIGHT, WIDTH

# Hands and arms among the Fluent emoji.
_HAND_PREFIXES = ("1f44", "1f590", "1f595", "1f596", "1f91", "1faf", "1f4aa", "1f90c", "1f90f")


# Alignment leaves errors of up to about 4 px.
MISALIGNMENT_SCALE = 0.4


class RenderedPair(NamedTuple):
    """(batch, channels, HEIGHT, WIDTH). The labels are aligned with `reference`."""

    reference: Tensor
    generated: Tensor
    defect: Tensor
    occlusion: Tensor


class SceneRenderer:
    """Renders `count` samples at a time, with randomness from torch's global generator."""

    def __init__(self, assets: Assets, count: int, device: torch.device) -> None:
        self.count, self.device = count, device
        self.y, self.x = torch.meshgrid(
            *(torch.arange(side, device=device) + 0.5 for side in (HEIGHT, WIDTH)), indexing="ij"
        )

        def load_images(pattern: str, mode: str, side: int) -> Tensor:
            images = (Image.open(io.BytesIO(path.read_bytes())).convert(mode) for path in assets.list_files(pattern))
            return torch.stack([pil_to_tensor(image.resize((side, side))) for image in images]).to(device)

        self.photos, self.objects = load_images("photos/*", "RGB", 384), load_images("objects/*", "RGBA", 160)
        self.hands = self.objects[[path.name.startswith(_HAND_PREFIXES) for path in assets.list_files("objects/*")]]

    def sample_uniform(self, low: float, high: float, channels: int = 1) -> Tensor:
        return torch.empty(self.count, channels, 1, 1, device=self.device).uniform_(low, high)

    def sample_flags(self, probability: float) -> Tensor:
        return (self.sample_uniform(0, 1) < probability).float()

    def sample_color(self) -> Tensor:
        return (
            self.sample_uniform(-0.1, 1.1) + self.sample_uniform(-0.7, 0.7, 3) * self.sample_uniform(0, 1) ** 2
        ).clamp(0.02, 1)

    def sample_noise(self, cell_size: float, channels: int = 1) -> Tensor:
        noise = torch.randn(
            self.count, channels, round(HEIGHT / cell_size) + 1, round(WIDTH / cell_size) + 1, device=self.device
        )
        return F.interpolate(noise, (HEIGHT, WIDTH), mode="bilinear") * 1.4

    def sample_curve_distance(self, offset_range: float = 45) -> Tensor:
        """Return the signed distance in pixels from a random parabola. Half of them are nearly axis-aligned."""
        axis_aligned = torch.floor(self.sample_uniform(0, 4)) * math.pi / 2 + self.sample_uniform(-0.08, 0.08)
        angle = self.sample_uniform(0, 2 * math.pi).lerp(axis_aligned, self.sample_flags(0.5))
        x, y = self.x - WIDTH / 2, self.y - HEIGHT / 2
        across, along = x * angle.cos() + y * angle.sin(), y * angle.cos() - x * angle.sin()
        return (
            across
            + along.square() * self.sample_uniform(-0.06, 0.06) ** 2
            - self.sample_uniform(-1, 1) * offset_range * (1 + angle.cos().abs())
        )

    def sample_stroke(self, probability: float, max_width: float, max_softness: float = 1) -> Tensor:
        half_width = self.sample_uniform(0.6, max_width)
        return ((half_width - self.sample_curve_distance().abs()) / self.sample_uniform(1, max_softness)).clamp(
            0, 1
        ) * self.sample_flags(probability)

    def sample_crops(self, images: Tensor, min_zoom: float, max_zoom: float, padding: str) -> Tensor:
        """Return random rotated crops of `images`. At zoom 1 the image is as wide as the canvas."""
        chosen = images[torch.randint(len(images), (self.count,), device=self.device)] / 255
        angle, zoom = (
            self.sample_uniform(0, 2 * math.pi),
            self.sample_uniform(math.log(min_zoom), math.log(max_zoom)).exp(),
        )
        x, y = self.x - self.sample_uniform(0, WIDTH), self.y - self.sample_uniform(0, HEIGHT)
        grid = torch.cat([x * angle.cos() + y * angle.sin(), y * angle.cos() - x * angle.sin()], 1) / (zoom * WIDTH / 2)
        return F.grid_sample(chosen, grid.permute(0, 2, 3, 1), padding_mode=padding, align_corners=False)

    def sample_photo(self) -> Tensor:
        return self.sample_crops(self.photos, 1.5, 10, "reflection") * self.sample_uniform(0.6, 1.1, 3)

    def sample_texture(self, probability: float) -> Tensor:
        weave = torch.sin(self.sample_curve_distance() * self.sample_uniform(0.4, 2.2))
        texture = (
            self.sample_noise(2)
            .lerp(self.sample_noise(6), self.sample_uniform(0, 1))
            .lerp(weave, self.sample_flags(0.3) * 0.7)
        )
        return texture * self.sample_uniform(0, 0.28) ** 2 * self.sample_flags(probability)

    def warp(self, images: Tensor, offsets: Tensor) -> Tensor:
        grid = torch.stack([(self.x + offsets[:, 0]) * 2 / WIDTH - 1, (self.y + offsets[:, 1]) * 2 / HEIGHT - 1], -1)
        return F.grid_sample(images, grid, padding_mode="border", align_corners=False)

    def blur(self, images: Tensor, sigma_y: Tensor, sigma_x: Tensor) -> Tensor:
        def make_matrix(positions: Tensor, sigma: Tensor) -> Tensor:
            return (-(positions[:, None] - positions).square() / (2 * sigma**2)).softmax(-1)

        return make_matrix(self.y[:, 0], sigma_y) @ images @ make_matrix(self.x[0], sigma_x).mT

    def draw_background(self, color: Tensor) -> Tensor:
        """Return the surface under the print: plain, striped, paneled or photographic."""
        surface = color + self.sample_flags(0.25) * 0.05 * self.sample_noise(80, 3)
        stripes = (torch.sin(self.sample_curve_distance() / self.sample_uniform(2, 9)) * 4 - 1.5).clamp(0, 1)
        surface = surface.lerp(self.sample_color(), stripes * self.sample_flags(0.06) * self.sample_uniform(0.2, 0.8))
        surface = surface.lerp(self.sample_photo(), self.sample_flags(0.12) * self.sample_uniform(0.1, 0.6))
        surface = surface.lerp(
            self.sample_color(), (self.sample_curve_distance(25) - 45).clamp(0, 1) * self.sample_flags(0.35)
        )
        return surface.lerp(self.sample_color(), self.sample_stroke(0.2, 2.5))

    def add_structure(self, surface: Tensor, strength: float) -> Tensor:
        """Add seams, zippers, relief and reflections, which a viewpoint or a pose moves."""
        teeth = 0.6 + 0.4 * torch.sin((self.x + self.y) * self.sample_uniform(0.5, 1.5))
        surface = surface.lerp(self.sample_color() * teeth, self.sample_stroke(0.1 * strength, 6))
        surface = surface.lerp(
            self.sample_color(), self.sample_stroke(0.15 * strength, 2.5) * self.sample_uniform(0.3, 1)
        )
        surface = surface.lerp(
            self.sample_photo(), self.sample_flags(0.15 * strength) * self.sample_uniform(0.05, 0.35)
        )
        return surface + self.sample_texture(0.3)

    def emboss_layer(self, layer: Tensor) -> Tensor:
        """Return the layer as a relief without color, lit from a random direction."""
        y_slope, x_slope = torch.gradient(F.avg_pool2d(layer[:, 3:], 3, 1, 1), dim=(2, 3))
        shading = x_slope * self.sample_uniform(-2, 2) + y_slope * self.sample_uniform(-2, 2)
        alpha = (shading.abs() + torch.hypot(x_slope, y_slope) * 0.4).clamp(max=1)
        return torch.cat([shading.clamp(0, 1).expand(-1, 3, -1, -1), alpha], 1)

    def apply_lighting(self, image: Tensor, strength: float) -> Tensor:
        shading = (
            self.sample_noise(90) * self.sample_uniform(0, 0.3)
            + self.sample_noise(20) * self.sample_uniform(0, 0.3) ** 2
        )
        shadow = (
            (self.sample_curve_distance() / self.sample_uniform(1.5, 20)).sigmoid()
            * self.sample_flags(0.3)
            * self.sample_uniform(0, 1.2)
        )
        exposure = self.sample_uniform(-1.2, 0.3) * self.sample_flags(0.5) + self.sample_uniform(
            -0.2, 0.2, 3
        ) * self.sample_uniform(0, 1)
        image = image.clamp(0.002, 1) ** self.sample_uniform(-0.35, 0.35).mul(strength).exp()
        image = image.lerp(image.mean(1, keepdim=True), self.sample_uniform(-0.3, 0.4) * strength)
        image = image * ((shading - shadow + exposure) * strength).exp()
        image = image / image.amax((1, 2, 3), keepdim=True).clamp(min=1) ** 0.75
        glare = self.sample_stroke(0.25, 16, 14) * self.sample_uniform(0.1, 0.85) + self.sample_uniform(
            0, 0.25
        ) * self.sample_flags(0.25)
        speculars = (self.sample_noise(7) - 2.6).clamp(0, 1) * self.sample_flags(0.08)
        image = image.lerp(torch.ones_like(image), ((glare + speculars) * strength).clamp(0, 1))
        # A hair, a thread, a cord or a clock's hand crosses the print.
        return image.lerp(self.sample_color(), self.sample_stroke(0.14 * strength, 3) * self.sample_uniform(0.4, 1))

    def add_occluder(self, image: Tensor, probability: float) -> tuple[Tensor, Tensor]:
        """Cover a part with a finger, a hand, an object, a strap, or the scene beyond the product's edge."""
        kind = self.sample_uniform(0, 1) + (1 - self.sample_flags(probability))
        angle, radius = self.sample_uniform(0, 2 * math.pi), self.sample_uniform(12, 55)
        x, y = self.x - self.sample_uniform(0, WIDTH), self.y - self.sample_uniform(0, HEIGHT)
        along = (x * angle.cos() + y * angle.sin()).clamp(min=0)
        distance = torch.hypot(x - along * angle.cos(), y - along * angle.sin())
        skin = torch.tensor([0.92, 0.68, 0.56], device=self.device).view(1, 3, 1, 1) * self.sample_uniform(
            0.25, 1.05
        ) + self.sample_uniform(-0.05, 0.05, 3)
        skin = skin * (1 - self.sample_uniform(0, 0.45) * (distance / radius).clamp(max=1) ** 4)
        plain = self.sample_color().lerp(self.sample_color(), self.sample_stroke(0.5, 8, 4))
        hand, item = (self.sample_crops(images, 0.9, 3, "zeros") for images in (self.hands, self.objects))
        edge = self.sample_curve_distance()
        options = (
            (0.2, skin, radius - distance),
            (0.3, hand[:, :3], hand[:, 3:]),
            (0.4, item[:, :3], item[:, 3:]),
            (0.48, plain, self.sample_uniform(6, 22) - edge.abs()),
            (0.72, plain, edge - 10),
            (0.95, self.sample_photo(), edge - 10),
            (1.0, self.sample_photo(), torch.ones_like(edge)),
        )
        content, mask = torch.zeros_like(image), torch.zeros_like(edge)
        for limit, option_content, option_mask in reversed(options):
            content, mask = (
                torch.where(kind < limit, option_content, content),
                torch.where(kind < limit, option_mask.clamp(0, 1), mask),
            )
        content = content * (0.1 * self.sample_noise(30)).exp() + self.sample_texture(0.3)
        sigma = self.sample_uniform(1.5, 8)
        image = image * (1 - self.blur(mask, sigma, sigma) * self.sample_uniform(0, 0.8))
        return image.lerp(content, mask), mask

    def sample_misalignment(self) -> tuple[Tensor, Tensor]:
        """Return the offsets from residual misregistration, curvature and folds, and the folds' shading."""
        x, y = (self.x - WIDTH / 2) / (WIDTH / 2), (self.y - HEIGHT / 2) / (HEIGHT / 2)
        linear = self.sample_uniform(-3, 3, 2) + self.sample_uniform(-4, 4, 2) * x + self.sample_uniform(-5, 5, 2) * y
        offsets = (linear + self.sample_noise(48, 2) * 1.8) * self.sample_uniform(0, 1.25)
        offsets = offsets + self.sample_noise(16, 2) * self.sample_uniform(0, 1) ** 2
        # Where a curved surface turns away, the end of a line is aligned worst.
        end_distance = (x * (self.sample_flags(0.5) * 2 - 1) - self.sample_uniform(0.1, 0.7)).clamp(min=0)
        end_offsets = torch.cat([self.sample_uniform(-25, 25), self.sample_uniform(-12, 12)], 1) * end_distance.square()
        offsets = offsets + end_offsets * self.sample_flags(0.15)
        phase = self.sample_curve_distance() / self.sample_uniform(5, 16) + self.sample_noise(60) * 0.6
        crease = (self.sample_curve_distance() / self.sample_uniform(1.5, 6)).tanh()
        has_folds, has_crease = self.sample_flags(0.18), self.sample_flags(0.1)
        offsets = (
            offsets
            + phase.sin() * self.sample_uniform(-3.5, 3.5, 2) * has_folds
            + crease * self.sample_uniform(-3.5, 3.5, 2) * has_crease
        )
        shading = (
            phase.cos() * self.sample_uniform(0, 0.35) * has_folds
            - (1 - crease.square()) * self.sample_uniform(0, 0.9) * has_crease
        )
        return offsets * MISALIGNMENT_SCALE, shading.exp()

    def render(self, reference_layer: Tensor, generated_layer: Tensor, color: Tensor, label: Tensor) -> RenderedPair:
        """Render premultiplied layers on a surface of `color`, at full resolution."""
        surface = self.draw_background(color)
        # A logo can be printed on another material, and foil reflects unevenly.
        other_color = (color + self.sample_uniform(-0.22, 0.22, 3) + self.sample_uniform(-0.15, 0.15)).clamp(0, 1)
        print_color = generated_layer[:, :3].sum((2, 3), keepdim=True) / (
            generated_layer[:, 3:].sum((2, 3), keepdim=True) + 1e-3
        )
        is_still_visible = ((print_color - other_color) * (print_color - color)).mean(1, keepdim=True) > 0.08
        generated_surface = self.warp(surface, self.sample_noise(90, 2) * 8 * self.sample_flags(0.3))
        generated_surface = generated_surface.lerp(
            self.draw_background(other_color), self.sample_flags(0.25) * is_still_visible
        )
        opacity = (1 - self.sample_flags(0.3) * (self.sample_uniform(0, 0.45) + 0.15 * self.sample_noise(40))).clamp(
            0.3, 1
        )
        generated_layer = generated_layer * opacity
        generated_layer[:, :3] += generated_layer[:, 3:] * (
            self.sample_uniform(-0.06, 0.06, 3) + self.sample_texture(0.2)
        )
        is_embossed = self.sample_flags(0.03) > 0
        reference_layer, generated_layer = (
            torch.where(is_embossed, self.emboss_layer(layer), layer) for layer in (reference_layer, generated_layer)
        )
        reference = self.add_structure(surface, 0.6) * (1 - reference_layer[:, 3:]) + reference_layer[:, :3]
        generated = self.add_structure(generated_surface, 0.7) * (1 - generated_layer[:, 3:]) + generated_layer[:, :3]

        # A three-dimensional part: in both images, from another viewpoint. It is not print, so never a defect.
        part = self.sample_crops(self.objects, 0.4, 2, "zeros")
        part[:, :3] = part[:, :3].lerp(self.sample_photo(), self.sample_uniform(0.2, 0.9))
        part = torch.where(
            self.sample_flags(0.3) > 0,
            torch.cat([self.sample_photo(), (self.sample_curve_distance() - 15).clamp(0, 1)], 1),
            part,
        )
        part[:, 3:] *= self.sample_flags(0.1)
        moved_part = self.warp(part, self.sample_noise(40, 2) * self.sample_uniform(1, 9))
        reference, generated = (
            reference.lerp(part[:, :3], part[:, 3:]),
            generated.lerp(moved_part[:, :3], moved_part[:, 3:]),
        )
        part_mask = torch.maximum(part[:, 3:], moved_part[:, 3:])

        reference, reference_occlusion = self.add_occluder(self.apply_lighting(reference, 0.5), 0.07)
        generated, occlusion = self.add_occluder(self.apply_lighting(generated, 0.75), 0.22)
        occlusion = torch.maximum(occlusion, reference_occlusion)
        is_covered = torch.maximum(occlusion, part_mask) > 0.5
        is_near_cover = F.max_pool2d(is_covered.float(), 9, 1, 4) > 0
        label = torch.where(is_near_cover, label.clamp(max=AMBIGUOUS), label) * ~is_covered
        occlusion = torch.maximum(occlusion, (part_mask > 0.5) * AMBIGUOUS)

        shared_offsets = self.sample_noise(96, 2) * self.sample_uniform(0, 5)
        images = self.warp(torch.cat([reference, generated, label, occlusion], 1), shared_offsets)
        reference, generated, label, occlusion = images.split([3, 3, 1, 1], 1)
        offsets, shading = self.sample_misalignment()
        return RenderedPair(
            reference.clamp(0, 1), self.warp(generated * shading, offsets).clamp(0, 1), label, occlusion
        )

    def apply_optics(self, image: Tensor, pixel_size: Tensor) -> Tensor:
        """Apply defocus, and the horizontal loss of resolution where a curved surface turns away."""
        sigma = pixel_size * (0.1 + self.sample_uniform(0, 0.75) ** 2) + self.sample_flags(0.12) * self.sample_uniform(
            0, 1.2
        )
        blurred = self.blur(image, sigma, sigma * (1 + self.sample_flags(0.25) * self.sample_uniform(0, 1.2)))
        defocus_weight = (self.sample_curve_distance() / 15).sigmoid() * self.sample_flags(0.1)
        return blurred.lerp(self.blur(blurred, self.sample_uniform(0.5, 2), self.sample_uniform(1, 3)), defocus_weight)


def apply_block_compression(image: Tensor) -> Tensor:
    """Quantize 8x8 DCT blocks, with a random step for each image, as JPEG does."""
    index = torch.arange(8, device=image.device)
    basis = torch.cos((2 * index + 1) * index[:, None] * math.pi / 16) * torch.where(index == 0, 8**-0.5, 0.5)[:, None]
    step = (0.002 + torch.rand(len(image), 1, 1, 1, 1, 1, device=image.device) ** 3 * 0.05) * (
        1 + 0.35 * (index + index[:, None])
    )
    coefficients = basis @ image.unfold(2, 8, 8).unfold(3, 8, 8) @ basis.T
    return (basis.T @ ((coefficients / step).round() * step) @ basis).transpose(3, 4).reshape(image.shape)


def capture_image(image: Tensor, height: int) -> Tensor:
    """Downsample to `height`, apply sharpening, noise and compression, and upsample again."""
    small = F.interpolate(image, (height, height * WIDTH // HEIGHT), mode="bicubic", antialias=True).clamp(0, 1)
    sharpening, noise = torch.rand(2, len(image), 1, 1, 1, device=image.device) ** 3
    small = small + (small - F.avg_pool2d(small, 3, 1, 1, count_include_pad=False)) * sharpening * 1.3
    small = apply_block_compression(small + torch.randn_like(small[:, :1]) * noise * 0.018)
    return F.interpolate(small, (HEIGHT, WIDTH), mode="bicubic").clamp(0, 1)
