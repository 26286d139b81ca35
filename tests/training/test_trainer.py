import shutil

import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from diffusers import PNDMScheduler, StableDiffusionInpaintPipeline
from scipy import stats

from hoifast.loading.checkpoint import load_checkpoint
from hoifast.training import batches
from hoifast.training.config import configure
from hoifast.training.draws import filled, keys_at
from hoifast.training.samples import Previewer
from hoifast.training.settings import ControlNetRecipe, Data, LoraRecipe, Running
from hoifast.training.trainer import Trainer
from tests.support.checkpoints import SCHEDULER


@pytest.fixture
def make(base, scenes, trained, tmp_path):
    def trainer(stage, model=base, **recipe):
        recipe = {"steps": 3, "batch_size": 4, "learning_rate": 1e-2, "min_area": 1} | recipe
        config = configure(
            LoraRecipe(rank=2, **recipe) if stage == "lora" else ControlNetRecipe(**recipe),
            Data(annotations=scenes / "trainval_hico.json", images=scenes / "images"),
            Running(),
            tmp_path / "adapter",
            adapter=trained["controlnet"] if stage == "lora" else None,
            model=str(model),
        )
        return Trainer(config, Accelerator(cpu=True))

    return trainer


def watch(module):
    """The arguments and result of each call."""
    calls = []
    module.register_forward_hook(lambda _, *call: calls.append(call), with_kwargs=True)
    return calls


def test_the_defaults_are_the_papers():
    first, second = ControlNetRecipe(), LoraRecipe()
    assert (first.learning_rate, second.learning_rate, second.rank, second.alpha) == (1e-5, 5e-6, 64, 32)
    for recipe in first, second:
        assert (recipe.batch_size, recipe.weight_decay, recipe.clip_norm) == (16, 0.01, 1)
        assert {recipe.rate(step, 10) for step in range(10)} == {recipe.learning_rate}


def test_the_cosine_schedule_is_torchs_after_its_warmup():
    optimizer = torch.optim.SGD([torch.zeros(1)], 1e-5)
    schedule, recipe = (
        torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9),
        ControlNetRecipe(schedule="cosine", warmup=2),
    )
    for step in range(9):
        assert recipe.rate(step, 9) == pytest.approx(schedule.get_last_lr()[0] * (1 if step else 0.5))
        optimizer.step()
        schedule.step()


@pytest.mark.parametrize("stage", ["controlnet", "lora"])
def test_a_stage_changes_all_of_its_own_weights_and_no_others(make, stage):
    trainer = make(stage, weight_decay=0)
    networks = {"vae": trainer.batches.vae, "text": trainer.objective.prompts.encoder._clips[0].model}
    everything = torch.nn.ModuleDict(networks | dict(trainer.denoiser.named_children()))
    before = {name: weight.clone() for name, weight in everything.state_dict().items()}
    list(trainer.updates())
    changed = {
        name for name, weight in everything.state_dict().items() if not torch.equal(weight, before[name])
    }
    assert changed == {
        name for name in before if {"controlnet": "controlnet.", "lora": ".lora_"}[stage] in name
    }


def test_the_controlnet_starts_as_the_unets_encoder_with_no_effect(make):
    trainer = make("controlnet")
    unet, controlnet = trainer.denoiser.unet.state_dict(), trainer.denoiser.controlnet.state_dict()
    assert torch.equal(controlnet.pop("conv_in.weight"), unet["conv_in.weight"][:, :4])
    assert all(torch.equal(each, unet[name]) for name, each in controlnet.items() if "controlnet" not in name)
    calls = watch(trainer.denoiser.controlnet)
    next(trainer.updates())
    down, mid = calls[0][2]
    assert not any(residual.any() for residual in (*down, mid))


def test_the_lora_is_on_every_convolution_of_the_resnet_blocks_and_nowhere_else(make):
    trainer = make("lora")
    expected = {
        f"unet.{block_name}.{name}"
        for block_name, block in load_checkpoint(trainer.config.source).unet.named_modules()
        for name, layer in block.named_children()
        if type(block).__name__ == "ResnetBlock2D" and isinstance(layer, torch.nn.Conv2d)
    }
    assert {name.partition(".lora_")[0] for name in trainer.weights} == expected


@pytest.mark.parametrize(("stage", "frozen"), [("controlnet", "unet"), ("lora", "controlnet")])
def test_no_gradient_passes_through_the_frozen_encoder(make, stage, frozen):
    trainer = make(stage)
    calls = watch(getattr(trainer.denoiser, frozen).mid_block)
    next(trainer.updates())
    assert [result.requires_grad for _, _, result in calls] == [False]


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction"])
def test_the_networks_get_what_diffusers_would_give_them_and_the_loss_is_the_bases(
    make, base, tmp_path, monkeypatch, prediction
):
    model = shutil.copytree(base, tmp_path / "model")
    PNDMScheduler(**SCHEDULER, prediction_type=prediction).save_pretrained(model / "scheduler")
    stock, trainer = StableDiffusionInpaintPipeline.from_pretrained(model), make("controlnet", model)
    stock.vae.requires_grad_(False)
    monkeypatch.setattr(batches, "normal", lambda *_: 0)  # the posterior's mean
    unet, controlnet = watch(trainer.denoiser.unet), watch(trainer.denoiser.controlnet)
    loss = next(trainer.updates())
    (inputs, timesteps, caption), _, output = unet[0]
    noisy, _, name, condition = controlnet[0][0]

    views = trainer.batches.viewer[keys_at(range(4), 0, len(trainer.config.examples.items))]
    image = stock.image_processor.preprocess(views.pixels.float().numpy() / 255)
    mask = filled(views.boxes[:, 1:], 64).float()
    latents, known = (0.18215 * stock.vae.encode(x).latent_dist.mean for x in (image, image * (mask < 0.5)))
    torch.testing.assert_close(inputs, torch.cat([noisy, F.interpolate(mask, 8), known], dim=1))
    assert torch.equal(condition, filled(views.boxes[:, :1], 64).float().repeat(1, 3, 1, 1))
    for given, texts in (caption, views.captions), (name, views.objects):
        torch.testing.assert_close(given, stock.encode_prompt(list(texts), "cpu", 1, False)[0])

    alpha = stock.scheduler.alphas_cumprod[timesteps].view(-1, 1, 1, 1)
    noise = (noisy - alpha.sqrt() * latents) / (1 - alpha).sqrt()
    assert stats.kstest(noise.flatten(), "norm").pvalue > 0.01
    target = noise if prediction == "epsilon" else alpha.sqrt() * noise - (1 - alpha).sqrt() * latents
    assert loss.item() == pytest.approx(F.mse_loss(output.sample, target).item(), rel=1e-4)


def test_timesteps_are_uniform(make):
    timesteps, seeds = make("controlnet", batch_size=3).objective.draw(range(9000))
    assert set(timesteps) == set(range(1000)) and len(set(seeds)) == 9000
    assert stats.kstest(timesteps, stats.uniform(-0.5, 1000).cdf).pvalue > 0.05


@pytest.mark.parametrize(("limit", "calls_a_step"), [(2048, 0), (3, 1)])
def test_prompts_are_encoded_once_unless_the_captions_are_too_many(make, monkeypatch, limit, calls_a_step):
    monkeypatch.setattr(batches, "MAX_PROMPTS", limit)
    trainer = make("controlnet", steps=2)
    calls = watch(trainer.objective.prompts.encoder._clips[0].model)
    list(trainer.updates())
    assert len(calls) == 2 * calls_a_step


def test_the_cache_holds_the_first_pass_and_spares_the_vae(make):
    source = make("controlnet").batches
    count = len(source.viewer.examples.items)
    (fresh,) = source.at([range(count)])
    source.cache(lambda *_: None)
    calls = watch(source.vae.encoder)
    (cached,) = source.at([range(count)])
    torch.testing.assert_close(cached[:3], fresh[:3])
    assert list(cached.captions) == list(fresh.captions) and not calls


def test_samples_give_the_controlnet_the_objects_name_and_withhold_what_is_flagged(make):
    trainer = make("controlnet")
    views, calls = trainer.batches.viewer[[(0, 0), (9, 0)]], watch(trainer.denoiser.controlnet)
    images = Previewer(trainer, safety=lambda _: [False, True]).inpaint(views, num_inference_steps=2)
    assert [len(image.unique()) > 1 for image in images] == [True, False]
    assert torch.equal(
        calls[0][1]["encoder_hidden_states"], trainer.objective.prompts(["bicycle", "suitcase"])
    )
    assert calls[0][1]["guess_mode"] and calls[0][1]["conditioning_scale"] == 0.9
