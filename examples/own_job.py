"""A sampling method of your own, as a job: one prompt for the first steps, and another for the rest."""

from dataclasses import replace

from hoifast import Pipeline, Request
from hoifast.sampling.state import SamplingState


def switch_prompt(model, first, second, at):
    """Each yielded state is sampled to its end, in one batch with other jobs'. No safety checker runs."""
    early, late = (
        model.plan_from_noise(model.completed(Request(prompt, seed=0, steps=20)), (model.native_size,) * 2)
        for prompt in (first, second)
    )
    state = SamplingState(replace(early, contexts=[*early.contexts[:at], *late.contexts[at:]]))
    yield state
    return model.decode(state.latent)


if __name__ == "__main__":
    with Pipeline.load("mini") as pipe:
        prompts = "a person riding a horse", "a person riding a bicycle"
        jobs = {
            at: pipe.submit_job(switch_prompt(pipe.models.primary.model, *prompts, at)) for at in (0, 5, 20)
        }
        for at, future in jobs.items():
            future.result().save(f"switched-at-{at}.png")
