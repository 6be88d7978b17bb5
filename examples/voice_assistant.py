"""Answers a spoken question aloud, through a server that has one model each for transcription, chat and speech.

omni serve openai/whisper-tiny HuggingFaceTB/SmolLM2-135M-Instruct facebook/mms-tts-eng
OPENAI_BASE_URL=http://127.0.0.1:8000/v1 OPENAI_API_KEY=none python voice_assistant.py question.wav answer.mp3
"""

import sys
from pathlib import Path

from openai import OpenAI

question_file, answer_file = map(Path, sys.argv[1:])
client = OpenAI()
model = ""  # the server takes the only model that fits each route

question = client.audio.transcriptions.create(model=model, file=question_file).text
print("Question:", question)

messages = [{"role": "user", "content": question}]
reply = client.chat.completions.create(model=model, messages=messages, max_tokens=60, temperature=0)
answer = reply.choices[0].message.content
print("Answer:", answer)

# The first sentence arrives while the others are still being made, so a player could begin at once.
speech = client.audio.speech.with_streaming_response
with speech.create(model=model, voice="default", input=answer, response_format=answer_file.suffix[1:]) as sound:
    sound.stream_to_file(answer_file)
