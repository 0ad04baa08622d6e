"""JSON Schemas of every response, written apart from the code that the tests hold to them."""

from lucebox.server.dialects.writer import Json

STRING: Json = {"type": "string"}
COUNT: Json = {"type": "integer", "minimum": 0}
NUMBER: Json = {"type": "number"}
BOOL: Json = {"type": "boolean"}
OBJECT: Json = {"type": "object"}
NULL: Json = {"type": "null"}


def record(required: Json | None = None, /, optional: Json | None = None, **more: Json) -> Json:
    fields = (required or {}) | more
    return {"type": "object", "properties": fields | (optional or {}), "required": list(fields)}


def each(schema: Json, names: str) -> Json:
    return dict.fromkeys(names.split(), schema)


def array(items: Json) -> Json:
    return {"type": "array", "items": items}


def any_of(*schemas: Json) -> Json:
    return {"anyOf": list(schemas)}


def nullable(schema: Json) -> Json:
    return any_of(schema, NULL)


def word(choices: str) -> Json:
    return {"enum": choices.split()}


# Shared

PROGRESS = record(each(STRING, "stage message") | each(nullable(COUNT), "done total"))
HEALTH = record(status=word("ok loading failed"), optional={"progress": PROGRESS})
OPENAI_ERROR = record(
    error=record(each(STRING, "message type") | each(nullable(STRING), "param code"))
)
ANTHROPIC_ERROR = record(type=word("error"), error=record(each(STRING, "type message")))
ANY_ERROR = any_of(OPENAI_ERROR, ANTHROPIC_ERROR, HEALTH)
TIMINGS = record(
    each(NUMBER, "prefill_ms decode_ms decode_tokens_per_sec acceptance_rate")
    | each(COUNT, "drafted_tokens accepted_tokens"),
    optional={"compression": record(each(COUNT, "kept_tokens prompt_tokens"), ms=NUMBER)},
)
DETAILS = {
    "finish_details": record(
        each(COUNT, "thinking_tokens content_tokens total_tokens"),
        close_kind=word("natural soft hard"),
        optional={"degenerate_decode": {"const": True}},
    )
}

# Models

MODEL = record(
    each(STRING, "id owned_by display_name created_at")
    | each(COUNT, "created context_length max_model_len")
    | each(word("model"), "object type")
)
MODEL_LIST = record(
    each(STRING, "first_id last_id"), object=word("list"), data=array(MODEL), has_more=BOOL
)
_CODEX_MODEL = record(
    each(STRING, "slug display_name description shell_type visibility base_instructions")
    | each(BOOL, "supported_in_api supports_reasoning_summaries support_verbosity")
    | each(COUNT, "priority context_window"),
    supported_reasoning_levels=array(record(each(STRING, "effort description"))),
    truncation_policy=record(mode=STRING, limit=COUNT),
    supports_parallel_tool_calls=BOOL,
    experimental_supported_tools=array(STRING),
)
CODEX_CATALOGUE = record(models=array(_CODEX_MODEL))

# Completions and Chat Completions

_USAGE = record(
    each(COUNT, "prompt_tokens completion_tokens total_tokens"),
    prompt_tokens_details=record(cached_tokens=COUNT),
    completion_tokens_details=record(reasoning_tokens=COUNT),
    timings=TIMINGS,
)


def _choices(kind: str, content: Json, logprobs: Json, *, is_chunk: bool) -> Json:
    reason = word("stop length tool_calls")
    choice = record(
        content,
        index=COUNT,
        logprobs=nullable(logprobs),
        finish_reason=nullable(reason) if is_chunk else reason,
        optional=DETAILS,
    )
    head = {
        "id": STRING,
        "object": word(kind),
        "created": COUNT,
        "model": STRING,
        "choices": array(choice),
    }
    if is_chunk:
        return any_of(record(head, optional={"usage": _USAGE}), OPENAI_ERROR)
    return record(head, usage=_USAGE)


_TEXT_LOGPROBS = record(
    tokens=array(STRING),
    token_logprobs=array(nullable(NUMBER)),
    top_logprobs=array(nullable(OBJECT | {"additionalProperties": NUMBER})),
    text_offset=array(COUNT),
)
COMPLETION = _choices("text_completion", {"text": STRING}, _TEXT_LOGPROBS, is_chunk=False)
COMPLETION_CHUNK = _choices("text_completion", {"text": STRING}, _TEXT_LOGPROBS, is_chunk=True)

_SCORE = {"token": STRING, "logprob": NUMBER, "bytes": array(COUNT)}
_CHAT_LOGPROBS = record(content=array(record(_SCORE, top_logprobs=array(record(_SCORE)))))
_CALL = {"id": STRING, "type": word("function"), "function": record(each(STRING, "name arguments"))}
_CHAT_MESSAGE = record(
    role=word("assistant"),
    content=nullable(STRING),
    optional=each(STRING, "reasoning_content reasoning")
    | {
        "reasoning_details": array(record(type=word("reasoning.text"), text=STRING)),
        "tool_calls": array(record(_CALL)),
    },
)
_DELTA = record(
    optional=each(STRING, "role content reasoning_content")
    | {"tool_calls": array(record(_CALL, index=COUNT))}
)
CHAT = _choices("chat.completion", {"message": _CHAT_MESSAGE}, _CHAT_LOGPROBS, is_chunk=False)
CHAT_CHUNK = _choices("chat.completion.chunk", {"delta": _DELTA}, _CHAT_LOGPROBS, is_chunk=True)

# Messages

_BLOCK = any_of(
    record(type=word("text"), text=STRING),
    record(type=word("thinking"), thinking=STRING, signature=STRING),
    record(type=word("tool_use"), id=STRING, name=STRING, input=OBJECT),
)
_STOP_REASON = word("end_turn tool_use max_tokens stop_sequence model_context_window_exceeded")
_ENDING = {"stop_reason": _STOP_REASON, "stop_sequence": nullable(STRING)}
_TOKENS = each(
    COUNT, "input_tokens cache_creation_input_tokens cache_read_input_tokens output_tokens"
)
_MESSAGE_HEAD = each(STRING, "id model") | {
    "type": word("message"),
    "role": word("assistant"),
    "content": array(_BLOCK),
}
MESSAGE = record(_MESSAGE_HEAD | _ENDING, usage=record(_TOKENS, timings=TIMINGS), optional=DETAILS)
_BLOCK_DELTA = any_of(
    *(
        record({field: STRING}, type=word(f"{field}_delta"))
        for field in ("text", "thinking", "signature")
    ),
    record(type=word("input_json_delta"), partial_json=STRING),
)
MESSAGE_EVENT = any_of(
    record(
        type=word("message_start"),
        message=record(_MESSAGE_HEAD | dict.fromkeys(_ENDING, NULL), usage=record(_TOKENS)),
    ),
    record(type=word("content_block_start"), index=COUNT, content_block=_BLOCK),
    record(type=word("content_block_delta"), index=COUNT, delta=_BLOCK_DELTA),
    record(type=word("content_block_stop"), index=COUNT),
    record(
        type=word("message_delta"),
        delta=record(_ENDING),
        usage=record(_TOKENS, timings=TIMINGS),
        optional=DETAILS,
    ),
    record(type=word("message_stop ping")),
    ANTHROPIC_ERROR,
)

# Responses

_OUTPUT_TEXT = record(
    each(array(OBJECT), "annotations logprobs"), type=word("output_text"), text=STRING
)
_REASONING_TEXT = record(type=word("reasoning_text"), text=STRING)
_ITEM_HEAD = {"id": STRING, "status": word("in_progress completed incomplete")}
_ITEM = any_of(
    record(_ITEM_HEAD, type=word("message"), role=word("assistant"), content=array(_OUTPUT_TEXT)),
    record(
        _ITEM_HEAD,
        type=word("reasoning"),
        summary=array(record(type=word("summary_text"), text=STRING)),
        content=array(_REASONING_TEXT),
    ),
    *(
        record(
            _ITEM_HEAD | each(STRING, f"call_id name {field}"),
            type=word(kind),
            optional={"namespace": STRING},
        )
        for kind, field in (("function_call", "arguments"), ("custom_tool_call", "input"))
    ),
)
_RESPONSE_USAGE = record(
    each(COUNT, "input_tokens output_tokens total_tokens"),
    input_tokens_details=record(each(COUNT, "cached_tokens cache_write_tokens")),
    output_tokens_details=record(reasoning_tokens=COUNT),
    timings=TIMINGS,
)
RESPONSE = record(
    each(STRING, "id model")
    | each(nullable(STRING), "instructions previous_response_id")
    | each(BOOL, "parallel_tool_calls store")
    | each(NUMBER, "temperature top_p"),
    object=word("response"),
    created_at=COUNT,
    status=word("in_progress completed incomplete failed"),
    output=array(_ITEM),
    error=nullable(record(each(STRING, "code message"))),
    incomplete_details=nullable(record(reason=word("max_output_tokens"))),
    usage=nullable(_RESPONSE_USAGE),
    max_output_tokens=nullable(COUNT),
    metadata=OBJECT,
    tools=array(OBJECT),
    tool_choice=any_of(STRING, OBJECT),
    optional=DETAILS,
)


def _events(kinds: str, fields: Json) -> Json:
    names = " ".join(f"response.{kind}" for kind in kinds.split())
    return record(fields, type=word(names), sequence_number=COUNT)


_IN_ITEM = {"item_id": STRING, "output_index": COUNT}
_IN_PART = _IN_ITEM | {"content_index": COUNT}
RESPONSE_EVENT = any_of(
    _events("created in_progress completed incomplete failed", {"response": RESPONSE}),
    _events("output_item.added output_item.done", {"output_index": COUNT, "item": _ITEM}),
    _events(
        "content_part.added content_part.done",
        _IN_PART | {"part": any_of(_OUTPUT_TEXT, _REASONING_TEXT)},
    ),
    _events("output_text.delta", _IN_PART | {"delta": STRING, "logprobs": array(OBJECT)}),
    _events("output_text.done", _IN_PART | {"text": STRING, "logprobs": array(OBJECT)}),
    _events("reasoning_text.delta", _IN_PART | {"delta": STRING}),
    _events("reasoning_text.done", _IN_PART | {"text": STRING}),
    _events(
        "function_call_arguments.delta custom_tool_call_input.delta", _IN_ITEM | {"delta": STRING}
    ),
    _events("function_call_arguments.done", _IN_ITEM | each(STRING, "name arguments")),
    _events("custom_tool_call_input.done", _IN_ITEM | each(STRING, "name input")),
)

# Props

_CACHE = each(COUNT, "capacity in_use lifetime_hits")
_RESIDENCY = word("auto persistent request-scoped")
_EFFORT = word("low medium high x-high max")
PROPS = record(
    each(STRING, "build_info model_alias model_path"),
    server=record(name=word("lucebox"), version=STRING, props_schema=COUNT),
    model=record(
        each(STRING, "arch tool_format") | each(nullable(STRING), "draft_path tokenizer_id")
    ),
    model_card=nullable(OBJECT),
    budget_envelope=record(
        each(COUNT, "default_max_tokens think_max_tokens hard_limit_reply_budget")
        | each(COUNT, "soft_limit_reply_budget soft_limit_close_rank")
        | each(nullable(STRING), "thinking_preamble thinking_preamble_format"),
        model_card_source=STRING,
        effort_tiers=record(dict.fromkeys(_EFFORT["enum"], COUNT)),
    ),
    default_generation_settings=record(
        each(COUNT, "n_ctx top_k")
        | each(NUMBER, "temperature top_p min_p repeat_penalty presence_penalty")
    ),
    sampling=record(
        capabilities=record(
            each(BOOL, "supports_temperature supports_top_p supports_top_k")
            | each(BOOL, "supports_frequency_penalty supports_seed")
        )
    ),
    reasoning=record(supported=BOOL, supported_efforts=array(_EFFORT), default=nullable(_EFFORT)),
    capabilities=record(each(BOOL, "reasoning_supported speculative_supported tools_supported")),
    speculative_mode=word("off pflash dflash mtp model lookup"),
    speculative=record(enabled=BOOL, ddtree_budget=nullable(COUNT)),
    runtime=record(
        each(STRING, "kernels weights kv_cache_k kv_cache_v target_device")
        | each(COUNT, "threads chunk fa_window")
        | each(BOOL, "lazy_draft target_sharding"),
        backend=word("cpu cuda"),
        draft_device=nullable(STRING),
        draft_residency=_RESIDENCY,
    ),
    pflash=record(
        each(nullable(BOOL), "skip_park bsa_enabled lm_head_fix router history")
        | each(nullable(NUMBER), "keep_ratio bsa_alpha"),
        enabled=BOOL,
        mode=word("off auto always"),
        threshold=nullable(COUNT),
        drafter_gguf=nullable(STRING),
        curve=nullable(STRING),
        exit_layers=nullable(COUNT),
        draft_residency=_RESIDENCY,
    ),
    prefix_cache=record(_CACHE, budget_bytes=COUNT),
    full_cache=record(_CACHE, enabled=BOOL, disk_bytes=COUNT, disk_policy=STRING),
    tool_replay=record(each(COUNT, "max_entries max_bytes current_entries current_bytes")),
    daemon=record(alive=BOOL),
    api=record(endpoints=array(STRING)),
)
