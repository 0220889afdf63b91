"""Triplets of random pixels."""

import numpy as np

from critic_core.datasets.triplets import Triplet
from critic_core.kontext.prompt import PromptTemplate
from support.models.samples import make_noise_image


def make_triplet(seed, width=32, height=32):
    subject = np.zeros((height, width), np.float32)
    subject[: 16 + 16 * (seed % 3 == 0), :16] = 1
    reference, degraded, target = (make_noise_image(3 * seed + index, width, height) for index in range(3))
    return Triplet(reference, degraded, target, subject, PromptTemplate.from_tag(["bottle", "red T-shirt"][seed % 2]))
