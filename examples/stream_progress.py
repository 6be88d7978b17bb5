"""Two callers at once. One follows its progress; the other gives up, which frees its place within a step."""

import asyncio

from omni_core import AsyncOmni, ImageRequest, Progress


async def main() -> None:
    async with AsyncOmni("google/ddpm-cifar10-32") as omni:
        slow = asyncio.create_task(omni.generate(ImageRequest(num_inference_steps=1000)))
        async for event in omni.stream(ImageRequest(seed=0, num_inference_steps=10)):
            print(f"{event.done}/{event.total}" if isinstance(event, Progress) else event.finish_reason)
        slow.cancel()


asyncio.run(main())
