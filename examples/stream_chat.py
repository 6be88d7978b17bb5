"""Print a reply as it is written."""

import asyncio

from omni_core import AsyncOmni, Progress


async def main():
    async with AsyncOmni("HuggingFaceTB/SmolLM2-135M-Instruct") as omni:
        async for event in omni.stream("Why is the sky blue?", max_tokens=60, seed=0):
            print(event.text if isinstance(event, Progress) else "\n", end="", flush=True)


asyncio.run(main())
