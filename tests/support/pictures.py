"""Pictures as each dialect sends them, and a record of which ones a server decodes and encodes."""

import base64
import json

from PIL import ImageFile

from support.serving import CHAT, user

MESSAGES = "/v1/messages"
RESPONSES = "/v1/responses"
PATHS = [CHAT, MESSAGES, RESPONSES]
SHOOT = {"name": "shoot", "description": "Takes a screenshot", "parameters": {"type": "object"}}
TOOLS = {
    CHAT: [{"type": "function", "function": SHOOT}],
    MESSAGES: [
        {"name": "shoot", "description": SHOOT["description"], "input_schema": {"type": "object"}}
    ],
    RESPONSES: [{"type": "function", **SHOOT}],
}


def data_url(file):
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def image_part(path, url):
    if path == CHAT:
        return {"type": "image_url", "image_url": {"url": url}}
    if path == RESPONSES:
        return {"type": "input_image", "image_url": url}
    header, _, data = url.partition(";base64,")
    source = {"type": "base64", "media_type": header.removeprefix("data:"), "data": data}
    return {"type": "image", "source": source if data else {"type": "url", "url": url}}


def parts(path, *pieces):
    """A piece is a text, the bytes of an image file, or a part as it is sent."""
    text_type = "input_text" if path == RESPONSES else "text"
    makers = {
        str: lambda text: {"type": text_type, "text": text},
        bytes: lambda file: image_part(path, data_url(file)),
        dict: dict,
    }
    return [makers[type(piece)](piece) for piece in pieces]


def asking(path, *pieces):
    return user(parts(path, *pieces))


def tool_turn(path, *pieces, call_id="c1"):
    """Returns a call of the tool `shoot`, and its result."""
    content = parts(path, *pieces)
    if path == CHAT:
        call = {"id": call_id, "type": "function", "function": {"name": "shoot", "arguments": "{}"}}
        result = {"role": "tool", "tool_call_id": call_id, "content": content}
        return [{"role": "assistant", "tool_calls": [call]}, result]
    if path == MESSAGES:
        call = {"type": "tool_use", "id": call_id, "name": "shoot", "input": {}}
        result = {"type": "tool_result", "tool_use_id": call_id, "content": content}
        return [{"role": "assistant", "content": [call]}, *user([result])]
    return [
        {"type": "function_call", "call_id": call_id, "name": "shoot", "arguments": json.dumps({})},
        {"type": "function_call_output", "call_id": call_id, "output": content},
    ]


def body(path, messages, **fields):
    return {"input" if path == RESPONSES else "messages": messages, **fields}


def answer(server, path, messages, max_tokens=16, **fields):
    """Returns the reply's text and the prompt's length, through the dialect's official SDK."""
    fields |= {"model": "m", "extra_body": {"temperature": 0}}
    if path == CHAT:
        create = server.openai.chat.completions.create
        completion = create(messages=messages, max_tokens=max_tokens, **fields)
        return completion.choices[0].message.content, completion.usage.prompt_tokens
    if path == MESSAGES:
        message = server.anthropic.messages.create(
            messages=messages, max_tokens=max_tokens, **fields
        )
        text = "".join(block.text for block in message.content if block.type == "text")
        return text, message.usage.input_tokens + message.usage.cache_read_input_tokens
    response = server.openai.responses.create(
        input=messages, max_output_tokens=max_tokens, **fields
    )
    return response.output_text, response.usage.input_tokens


def count_decodes(monkeypatch):
    """Returns a list that gets the size of each file whose pixels Pillow decodes."""
    decoded = []
    prepare = ImageFile.ImageFile.load_prepare

    def counted(image):
        decoded.append(image.size)
        prepare(image)

    monkeypatch.setattr(ImageFile.ImageFile, "load_prepare", counted)
    return decoded


def watch_tower(model):
    """Returns a list that gets each image that reaches the model's tower."""
    seen = []
    tower = model.vision.tower
    encode = tower.encode

    def watched(image, run):
        seen.append(image.copy())
        return encode(image, run)

    tower.encode = watched
    return seen
