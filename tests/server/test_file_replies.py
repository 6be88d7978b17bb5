"""What the headers say when a reply's body is a file."""

import asyncio

from omni_core import AsyncOmni
from support.serving import in_process


def test_a_file_has_the_digests_and_the_warnings_that_its_json_has(tiny):
    body = {"prompt": "a cat", "seed": 0, "num_inference_steps": 1, "size": "16x16", "n": 2, "output_format": "jpeg"}

    async def scenario():
        async with AsyncOmni(tiny["sd"], platform="cpu", bit_exact=True) as omni, in_process({"sd": omni}) as http:
            generate = omni.generate

            async def warn(*arguments, **keywords):
                [result] = await generate(*arguments, **keywords)
                result.outputs[0].warnings.append("a picture is black")
                return [result]

            omni.generate = warn
            forms = [{}, {"response_format": "file"}, {"response_format": "file", "n": 1}]
            return [await http.post("/v1/images/generations", json=body | form) for form in forms]

    listed, archive, picture = asyncio.run(scenario())
    digests = [item["digest"] for item in listed.json()["data"]]
    assert archive.headers["x-digest"].split(",") == digests
    assert picture.headers["x-digest"] == digests[0]
    assert {reply.headers["x-warnings"] for reply in (listed, archive, picture)} == {"a picture is black"}
