"""The VAE: first whole, then its decoder alone, which can go on learning once the latents are fixed."""

import torch
from diffusers import AutoencoderKL
from torch import Tensor

from tools.mini.render.scene import SIZE
from tools.mini.train.batches import images_of, random_scenes, to_signed
from tools.mini.train.loop import Run, fit, seeded

FACTOR = 8
_CROP = 64


def build_vae() -> AutoencoderKL:
    return AutoencoderKL(
        block_out_channels=(16, 16, 32, 64),
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        layers_per_block=1,
        latent_channels=4,
        norm_num_groups=1,  # a third faster on a CPU than 4, and its statistics depend less on the crop
        mid_block_add_attention=False,
        sample_size=SIZE,
        scaling_factor=0.18215,
    )


def _reconstruction(decoded: Tensor, images: Tensor) -> dict[str, Tensor]:
    """L1 keeps flat colours flat, L2 finds the small parts, and the error's differences keep edges sharp."""
    error = decoded.float() - images
    edges = error.diff(dim=2).abs().mean() + error.diff(dim=3).abs().mean()
    return {"l1": error.abs().mean(), "l2": 2 * error.square().mean(), "edges": 0.5 * edges}


def _with_holes(images: Tensor) -> Tensor:
    """Greys out a box in some images, as inpainting does before it encodes them."""
    for image in images:
        if torch.rand(()) < 0.08:
            (top, bottom), (left, right) = torch.randint(SIZE, (2, 2)).sort().values.tolist()
            image[:, top:bottom, left:right] = 0
    return images


def train_vae(run: Run, steps: int) -> None:
    vae = run.place(seeded(build_vae))

    def losses(step: int) -> dict[str, Tensor]:
        # Crops are mostly figure, so they teach more; whole images then settle the norms' statistics.
        whole = step >= 0.85 * steps
        images = _with_holes(to_signed(images_of(random_scenes(2 if whole else 6))))
        if not whole:
            corners = torch.randint(8, SIZE - _CROP - 7, (len(images), 2)).tolist()
            crops = [i[:, y : y + _CROP, x : x + _CROP] for i, (y, x) in zip(images, corners, strict=True)]
            images = torch.stack(crops).contiguous(memory_format=torch.channels_last)
        images = images.to(run.device)
        posterior = vae.encode(images).latent_dist
        divergence = posterior.kl().float().mean() / posterior.mean[0].numel()
        return {**_reconstruction(vae.decode(posterior.sample()).sample, images), "kl": 2e-3 * divergence}

    fit(run, "vae", vae, losses, steps, rate=3e-3)


@torch.no_grad()
def standardised_vae(run: Run) -> AutoencoderKL:
    """The trained VAE, rescaled so that `scaling_factor` × latent has mean 0 and variance 1 a channel."""
    vae = run.trained("vae", build_vae())

    def measure() -> dict[str, Tensor]:
        images = to_signed(images_of(random_scenes(run.scaled(128)))).to(run.device)
        latents = torch.cat([vae.encode(batch).latent_dist.mean for batch in images.split(16)])
        return {"mean": latents.mean(dim=(0, 2, 3)), "deviation": latents.std(dim=(0, 2, 3))}

    moments = run.cached("latent-moments", measure)
    # z' = gain·(z − mean) folds into the 1×1 convolutions on either side of the latent.
    mean, gain = moments["mean"], 1 / (moments["deviation"] * vae.config.scaling_factor)
    into, out_of = vae.quant_conv, vae.post_quant_conv
    into.weight[:4] *= gain[:, None, None, None]
    into.bias[:4] = gain * (into.bias[:4] - mean)
    into.bias[4:] += 2 * gain.log()  # the log-variance
    out_of.bias += out_of.weight.flatten(1) @ mean
    out_of.weight /= gain[None, :, None, None]
    return vae


@torch.no_grad()
def encode(run: Run, vae: AutoencoderKL, signed: Tensor) -> Tensor:
    """The posterior's mean, at the scale that the U-Net sees."""
    with run.autocast():
        return vae.encode(signed.to(run.device)).latent_dist.mean.float() * vae.config.scaling_factor


def decode(vae: AutoencoderKL, latents: Tensor) -> Tensor:
    return vae.decode(latents / vae.config.scaling_factor).sample


def train_decoder(run: Run, steps: int) -> None:
    vae = standardised_vae(run).requires_grad_(False)
    vae.decoder.requires_grad_(True)

    def losses(_: int) -> dict[str, Tensor]:
        images = to_signed(images_of(random_scenes(2))).to(run.device)
        latents = encode(run, vae, images)
        # Sampled latents are never exact, so the decoder learns to give clean shapes from nearby ones.
        latents += 0.25 * torch.rand_like(latents[:, :1, :1, :1]) * torch.randn_like(latents)
        return _reconstruction(decode(vae, latents), images)

    fit(run, "decoder", vae, losses, steps, rate=1.5e-3)
