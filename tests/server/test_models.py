"""Which checkpoint serves an edit, and with which defaults."""

import shutil

import torch
from diffusers import LCMScheduler
from PIL.PngImagePlugin import PngInfo
from safetensors.torch import save_file

from hoifast import read_settings
from hoifast.loading.bundle import MINI
from hoifast.server import Limits, create_app
from tests.server.support import EDITS, GENERATIONS, REFINEMENTS, as_file, decoded, image_of, refusal, running
from tests.support.checkpoints import random_pipeline
from tests.support.compare import pixel_gap
from tests.support.loras import random_lora
from tests.support.pipelines import PROMPT, load


def test_edits_use_the_served_checkpoint_and_its_loras(tiny_folder, tmp_path, photo, mask):
    save_file({"lora_unet_conv_out.diff_b": torch.ones(4)}, lora := tmp_path / "ink.safetensors")
    with load(tiny_folder, safety_checker=False) as plain:
        without = plain.inpaint(photo, PROMPT, mask=mask, steps=2, seed=0).image
    with load(tiny_folder, loras=[lora], safety_checker=False) as served:
        with running(create_app(served, tasks=["inpaint"])) as client:
            response = client.upload(EDITS, image=photo, mask=mask, seed=0)
        expected = served.inpaint(photo, PROMPT, mask=mask, steps=2, seed=0).image
    assert response.json()["model"] == tiny_folder.name
    assert pixel_gap(image_of(response), expected) == 0 < pixel_gap(expected, without)


def test_no_answer_names_the_servers_files(tiny_folder, tmp_path, photo, mask):
    save_file({"lora_unet_conv_out.diff_b": torch.ones(4)}, lora := tmp_path / "secret-ink.safetensors")
    save_file({"emb_params": torch.ones(1, 16)}, word := tmp_path / "secret-word.safetensors")
    vae = shutil.copytree(tiny_folder / "vae", tmp_path / "secret-vae")
    options = {"loras": [lora], "embeddings": [word], "vae": vae, "safety_checker": False}
    with load(tiny_folder, **options) as served, running(create_app(served)) as client:
        own = served.generate(PROMPT, steps=1, rounds=0)
        origin, recipe = own.origin, PngInfo()
        hashes = *origin.lora_hashes, origin.vae_hash, origin.model_hash, origin.embeddings[0][1]
        assert all(each.encode() in own.to_png() for each in ("secret", *hashes))
        recipe.add_text("parameters", "a <lora:other:1>\nSteps: 2, Seed: 1, Model: other, VAE: other")
        for response in (
            client.generate(),
            client.upload(EDITS, image=photo, mask=mask),
            client.upload(REFINEMENTS, image=as_file(photo, pnginfo=recipe)[1], mask=mask, candidates=1),
        ):
            said = str(image_of(response).info) + str(response.json()["data"][0] | {"b64_json": ""})
            assert [each for each in ("secret", *hashes) if each in said] == []
        right, wrong = (client.generate(prompt=f"<lora:{name}:1>") for name in ("secret-ink", "other"))
    assert right.json()["data"][0]["warnings"] == wrong.json()["data"][0]["warnings"] != []


def test_openais_client_chooses_a_lora_set_as_its_model(tiny_folder, stock, tmp_path, photo, mask):
    sets = {"ink": random_lora(tmp_path / "secret.safetensors", stock, 0), "lost": tmp_path / "secret"}
    few = {"steps": 2, "seed": 0}
    with (
        load(tiny_folder, lora_sets=sets, safety_checker=False) as served,
        running(create_app(served)) as client,
    ):
        plain, ink = client.openai.models.list()
        assert (plain.id, plain.lora_sets, ink.id, ink.tasks) == (served.name, ["ink"], "ink", plain.tasks)
        assert client.openai.models.retrieve("ink") == ink

        images, options = client.openai.images, few | {"rounds": 0}
        (made,) = images.generate(model="ink", prompt=PROMPT, extra_body=options).data
        expected, image = served.generate(PROMPT, lora_set="ink", **options), decoded(made.b64_json)
        assert pixel_gap(image, expected.image) == 0 < pixel_gap(image, image_of(client.generate(seed=0)))
        assert made.lora_set == "ink" and read_settings(image).request == expected.request
        assert "secret" not in str(image.info) and expected.origin.lora_hashes[0] not in str(image.info)
        assert pixel_gap(image_of(client.generate(seed=0, model="dall-e-3", lora_set="ink")), image) == 0
        for path, call, more in (EDITS, served.inpaint, {}), (REFINEMENTS, served.refine, {"rounds": 1}):
            edited = image_of(client.upload(path, image=photo, mask=mask, model="ink", seed=0, **more))
            assert pixel_gap(edited, call(photo, PROMPT, mask=mask, lora_set="ink", **few, **more).image) == 0

        for name in "oil", "lost":
            assert f"ask for {served.name!r} or 'ink'," in refusal(client.generate(model=name), 404)
            assert refusal(client.generate(lora_set=name), 422).endswith(f"set {name!r}: ask for 'ink'")
        assert "different sets" in refusal(client.generate(model="ink", lora_set="oil"), 422)


def test_a_lora_set_is_not_offered_for_edits_on_a_second_checkpoint(tmp_path, photo, monkeypatch):
    save_file({"lora_unet_conv_out.diff_b": torch.ones(4)}, lora := tmp_path / "ink.safetensors")
    with load("mini", lora_sets={"ink": lora}) as pipeline:
        monkeypatch.setattr(pipeline, "warmup", lambda *_, **__: None)
        with running(create_app(pipeline)) as client:
            assert client.get("/v1/models/ink").json()["tasks"] == ["generate", "refine"]
            assert "another checkpoint" in refusal(client.upload(EDITS, image=photo, model="ink"), 422)


def test_a_server_of_an_inpainting_checkpoint_alone_finds_the_subject(photo, monkeypatch):
    with load("mini", task="inpaint") as pipeline:
        monkeypatch.setattr(pipeline, "warmup", lambda *_, **__: None)
        with running(create_app(pipeline)) as client:
            assert client.upload(EDITS, image=photo, object="horse").json()["data"][0]["region"] == "subject"


def test_a_distilled_models_own_defaults_are_documented_limited_and_run(tmp_path):
    distilled = random_pipeline()
    distilled.scheduler = LCMScheduler.from_config(distilled.scheduler.config)
    distilled.save_pretrained(tmp_path)
    with (
        load(tmp_path) as pipeline,
        running(create_app(pipeline, tasks=["generate"], limits=Limits(max_steps=8))) as client,
    ):
        (body,) = (
            client.get("/openapi.json")
            .json()["paths"][GENERATIONS]["post"]["requestBody"]["content"]
            .values()
        )
        ran = read_settings(image_of(client.generate(steps=None))).request
    for name, value in {"steps": 4, "sampler": "lcm", "guidance_scale": 0}.items():
        assert body["schema"]["properties"][name]["default"] == getattr(ran, name) == value


def test_a_server_for_edits_starts_offline_without_a_detector(photo, mask, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("HOIFAST_MODELS", str(tmp_path))  # it is empty, and nothing is downloaded
    with (
        load(MINI / "inpaint", detector=None, safety_checker=False) as pipeline,
        running(create_app(pipeline)) as client,
    ):
        assert client.upload(EDITS, image=photo, mask=mask).status_code == 200
        refused = client.upload(EDITS, image=photo, object="horse")
    assert (refused.status_code, refused.json()["error"]["param"]) == (422, "mask")
    assert "people cannot be detected" in caplog.text
