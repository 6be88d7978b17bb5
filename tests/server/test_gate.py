import asyncio
import gc

from omni_core import AsyncOmni
from omni_server.middleware import Gate
from omni_server.service import Service
from omni_server.settings import ServerSettings


def test_a_refusal_leaves_nothing_for_the_collector(bert):
    """Under a flood, its pauses would be the slowest answers."""
    with AsyncOmni(bert) as omni:
        gate, statuses = Gate(None, Service({"bert": omni}, ServerSettings())), []

    async def send(message):
        statuses.append(message.get("status"))

    async def garbage_of(count):
        gc.collect()
        for _ in range(count):
            await gate({"type": "http", "method": "POST", "path": "/v1/embeddings", "headers": []}, None, send)
        return gc.collect()

    gc.disable()
    try:
        assert asyncio.run(garbage_of(100)) < 100
    finally:
        gc.enable()
    assert statuses.count(503) == 100
