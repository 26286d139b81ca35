"""The text-to-image U-Net with its text encoder, and the inpainting U-Net that is tuned from it."""

import torch
import torch.nn.functional as F
from diffusers import DDIMScheduler, UNet2DConditionModel
from diffusers.models.attention_processor import Attention
from torch import Tensor, nn

from tools.mini.render.scene import SIZE
from tools.mini.train.latents import generation_pool, inpainting_pool
from tools.mini.train.loop import Pool, Run, fit, seeded
from tools.mini.train.text import WIDTH, build_text_encoder, caption_table
from tools.mini.train.vae import FACTOR

_BATCH = 48


def build_scheduler() -> DDIMScheduler:
    # Stable Diffusion's, but noisier at the end: at its beta_end of 0.012 the last step still shows the
    # picture's layout, which sampling from pure noise cannot supply.
    return DDIMScheduler(
        beta_start=0.00085,
        beta_end=0.018,
        beta_schedule="scaled_linear",
        prediction_type="v_prediction",
        clip_sample=False,
        set_alpha_to_one=False,
        steps_offset=1,
    )


class RecordingAttention:
    """Plain attention that keeps its cross-attention maps. At these sizes it also beats the fused kernel."""

    def __init__(self) -> None:
        self.maps: list[Tensor] = []  # [N, pixels, tokens] each

    def __call__(
        self, layer: Attention, hidden: Tensor, encoder_hidden_states: Tensor | None, attention_mask: None
    ) -> Tensor:
        source = hidden if encoder_hidden_states is None else encoder_hidden_states
        projections = layer.to_q(hidden), layer.to_k(source), layer.to_v(source)
        query, key, value = (x.unflatten(-1, (layer.heads, -1)).transpose(1, 2) for x in projections)
        weights = (query @ key.mT * layer.scale).softmax(dim=-1)
        if encoder_hidden_states is not None:
            self.maps.append(weights.float().mean(dim=1))
        return layer.to_out[0]((weights @ value).transpose(1, 2).flatten(2))


class Denoiser(nn.Module):
    def __init__(self, in_channels: int = 4) -> None:
        super().__init__()
        self.text_encoder = build_text_encoder()
        self.unet = UNet2DConditionModel(
            sample_size=SIZE // FACTOR,
            in_channels=in_channels,
            block_out_channels=(64, 64, 96),
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
            layers_per_block=1,
            cross_attention_dim=WIDTH,
            attention_head_dim=2,  # diffusers reads this as the number of heads
            norm_num_groups=8,
        )
        self._attention = RecordingAttention()
        self.unet.set_attn_processor(self._attention)

    def forward(self, inputs: Tensor, timesteps: Tensor, ids: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The predicted v, and each layer's cross-attention."""
        self._attention.maps = []
        text = self.text_encoder(ids).last_hidden_state
        return self.unet(inputs, timesteps, text).sample, self._attention.maps


def _attention_loss(maps: list[Tensor], names_object: Tensor, objects: Tensor) -> Tensor:
    """Draws the attention on the object's tokens onto the object.

    Stable Diffusion learns this unasked; with six captions, nothing else would
    make one token stand for one thing.
    """
    losses = []
    for pixels in sorted({each.shape[1] for each in maps}):
        mean = torch.stack([each for each in maps if each.shape[1] == pixels]).mean(dim=0)
        share = (mean * names_object[:, None]).sum(dim=-1).clamp(1e-4, 1 - 1e-4)
        target = 0.6 * F.adaptive_avg_pool2d(objects, round(pixels**0.5)).flatten(1)
        entropy = -target * share.log() - (1 - target) * (1 - share).log()
        losses.append((entropy * names_object.any(dim=1, keepdim=True)).mean())
    return sum(losses)


def _train(run: Run, name: str, model: Denoiser, pool: Pool, steps: int, rate: float) -> None:
    scheduler = build_scheduler()
    ids, names_object = (table.to(run.device) for table in caption_table())
    if run.compile:
        model.unet.compile()

    def losses(_: int) -> dict[str, Tensor]:
        rows = torch.randint(len(pool["latents"]), (_BATCH,))
        caption = pool["interaction"][rows], torch.randint(ids.shape[1], (_BATCH,), device=run.device)
        latents = pool["latents"][rows]
        noise = torch.randn_like(latents)
        # One timestep from each of _BATCH equal strata, which steadies the gradient.
        timesteps = ((1000 * torch.arange(_BATCH) + torch.randint(1000, (_BATCH,))) // _BATCH).to(run.device)
        inputs = scheduler.add_noise(latents, noise, timesteps)
        if "context" in pool:
            inputs = torch.cat([inputs, pool["context"][rows]], dim=1)
        velocity, maps = model(inputs.contiguous(memory_format=torch.channels_last), timesteps, ids[caption])
        return {
            "v": F.mse_loss(velocity.float(), scheduler.get_velocity(latents, noise, timesteps)),
            "attention": 0.02 * _attention_loss(maps, names_object[caption], pool["object"][rows]),
        }

    fit(run, name, model, losses, steps, rate)


def train_generate(run: Run, steps: int) -> None:
    _train(run, "generate", run.place(seeded(Denoiser)), generation_pool(run), steps, rate=2e-3)


def train_inpaint(run: Run, steps: int) -> None:
    weights = run.load("generate")["average"]
    # Zero weights on the mask and the masked image: it starts as the text-to-image model.
    weights["unet.conv_in.weight"] = F.pad(weights["unet.conv_in.weight"], (0, 0, 0, 0, 0, 5))
    model = Denoiser(in_channels=9)
    model.load_state_dict(weights)
    model.text_encoder.requires_grad_(False)
    _train(run, "inpaint", run.place(model), inpainting_pool(run), steps, rate=1e-3)
