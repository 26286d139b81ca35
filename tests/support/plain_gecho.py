"""GeCHO's sampling for one image on diffusers, as the paper states it: attention matrices are stored."""

from contextlib import contextmanager

import torch
import torch.nn.functional as F


class StoringAttention:
    """An attention processor that keeps the probabilities of its last call, [B, heads, pixels, tokens]."""

    def __call__(self, layer, hidden, encoder_hidden_states, attention_mask=None):
        query = layer.head_to_batch_dim(layer.to_q(hidden))
        key, value = (layer.head_to_batch_dim(f(encoder_hidden_states)) for f in (layer.to_k, layer.to_v))
        probabilities = layer.get_attention_scores(query, key)
        self.stored = probabilities.unflatten(0, (-1, layer.heads))
        return layer.to_out[0](layer.batch_to_head_dim(probabilities @ value))


def cross_attentions(unet, level):
    blocks = unet.down_blocks[level], unet.up_blocks[-1 - level]
    return [each.transformer_blocks[0].attn2 for block in blocks for each in block.attentions]


@contextmanager
def storing(unet, level):
    layers = cross_attentions(unet, level)
    before = [layer.processor for layer in layers]
    for layer in layers:
        layer.set_processor(StoringAttention())
    try:
        yield [layer.processor for layer in layers]
    finally:
        for layer, processor in zip(layers, before, strict=True):
            layer.set_processor(processor)


def mask_from(attention, holes):
    """From [B, h, w] and [B, 1, H, W] to [B, 1, H, W]."""
    taps = attention.new_tensor([0.3263, 0.3474, 0.3263])
    smooth = F.conv2d(F.pad(attention[:, None], [1] * 4, "reflect"), torch.outer(taps, taps)[None, None])
    kept = smooth > smooth.flatten(1).quantile(0.9, 1).view(-1, 1, 1, 1)
    return F.interpolate(kept.float(), holes.shape[2:]) * holes


def token_positions(tokenizer, prompt, name):
    ids, wanted = tokenizer(prompt).input_ids, tokenizer(name, add_special_tokens=False).input_ids
    start = max(k for k in range(len(ids)) if ids[k : k + len(wanted)] == wanted)
    return list(range(start, start + len(wanted)))


@torch.no_grad()
def inpaint(stock, photo, mask, prompt, name, placement, steps, seed):
    """The last latent, and the mask that conditioned each step but the first."""
    generator, scheduler = torch.Generator().manual_seed(seed), stock.scheduler
    pixels, hole = stock.image_processor.preprocess(photo), stock.mask_processor.preprocess(mask)
    latent_size = [side // 8 for side in pixels.shape[2:]]
    x = torch.randn(1, 4, *latent_size, generator=generator)
    masked = stock.vae.encode(pixels * (1 - hole)).latent_dist.sample(generator)
    known = torch.cat([F.interpolate(hole, latent_size), masked * stock.vae.config.scaling_factor], 1)
    scene, empty = stock.encode_prompt(prompt, "cpu", 1, True)
    thing, _ = stock.encode_prompt(name, "cpu", 1, False)
    level = 1 if placement == "token" else 2
    tokens = token_positions(stock.tokenizer, prompt if placement == "token" else name, name)

    scheduler.set_timesteps(steps)
    masks = []
    with storing(stock.unet, level) as processors:
        for t in scheduler.timesteps:
            inputs, residuals = torch.cat([x, known], 1), {}
            if masks:
                down, middle = stock.controlnet(
                    x, t, thing, masks[-1].repeat(1, 3, 1, 1), 0.9, guess_mode=True, return_dict=False
                )
                residuals = {"down_block_additional_residuals": down, "mid_block_additional_residual": middle}
            unconditional = stock.unet(inputs, t, empty).sample
            conditional = stock.unet(inputs, t, scene, **residuals).sample
            if placement == "prompt":
                stock.unet(inputs, t, thing)
            attention = torch.stack([each.stored[..., tokens] for each in processors]).mean((0, 2, 4))
            masks.append(mask_from(attention.view(1, *(-(-side // 2**level) for side in latent_size)), hole))
            epsilon = unconditional + 7.5 * (conditional - unconditional)
            x = scheduler.step(epsilon, t, x, generator).prev_sample
    return x, torch.cat(masks[:-1])[:, 0] > 0
