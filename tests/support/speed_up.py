"""Speed Up on the tiny random FLUX, and on the demo FLUX where pictures matter."""

import base64
import json
import zlib
from dataclasses import replace

import torch

from slipstream.cache_backends import similarity
from slipstream.harness.benchmarks.fidelity.subjects import subject
from slipstream.harness.demo.standins import words
from slipstream.harness.demo.standins.loaders import Autoencoder
from slipstream.nodes.speed_up import SpeedUp
from slipstream.runtime.methods.stores.identity import weights_of
from slipstream.runtime.methods.stores.model_files import ModelFile
from slipstream.runtime.options import PINNED
from support.models import sample

VAE, STEPS = Autoencoder("flux"), 20


def sped_up(model, fidelity=25, plan="", vae=VAE):
    return SpeedUp.execute(model, vae, fidelity, plan)[0]


def report(model, steps=STEPS, **job):
    return sample(model, steps, **job).run["cache"]


def queues(model, count, steps=STEPS, first_seed=100, **job):
    return [report(model, steps, seed=first_seed + queue, **job) for queue in range(count)]


def cost(each):
    """Returns a queue's work as a share of the plain run's."""
    return (each["evaluations"] + each["extra_evaluations"]) / each["plain_evaluations"]


def stored(model):
    return ModelFile(weights_of(model)).stored


def demo_job(prompt):
    job = replace(subject("demo-flux"), text=words.embed(prompt)[None])
    return {"latent": job.latent[:1], "positive": job.conditioning()}


def decibels(plain, fast, vae=VAE):
    frames = ((vae.decode(each.latent) * 255).to(torch.uint8).numpy() for each in (plain, fast))
    return similarity.psnr(*frames)


def unpacked(plan):
    return json.loads(zlib.decompress(base64.b64decode(plan.partition(":")[2])))


def packed(content, prefix=PINNED):
    content = content if isinstance(content, bytes) else json.dumps(content).encode()
    return prefix + base64.b64encode(zlib.compress(content)).decode()
