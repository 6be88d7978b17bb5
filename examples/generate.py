"""Eight pictures in one call. They share every pass through the model."""

from omni_core import ImageRequest, Omni

with Omni("google/ddpm-cifar10-32") as omni:
    results = omni.generate([ImageRequest(seed=seed, num_inference_steps=50) for seed in range(8)])

for result in results:
    result.images[0].save(f"seed-{result.seed}.png")
