"""OpenAPI for the plain ASGI routes, which FastAPI cannot describe by itself."""

import msgspec

from backends.replies import Json
from router.api.messages.fields import CountTokensRequest, MessagesRequest
from router.api.openrouter import Provider
from router.api.overrides import CLASS_HEADER, LIMIT_HEADERS, Routing
from router.api.responses.fields import ResponsesRequest
from router.api.translation.tools import IGNORED_TOOLS_HEADER

REPLY_HEADERS = {
    "x-request-id": "Names the request in logs and on the status page.",
    "x-router-backend": "The backend that answered.",
    "x-router-model": "The upstream's id for the model that answered.",
    "x-router-reason": "Why it was chosen.",
    "x-router-predicted-ttft-ms": "The first token's predicted time, from arrival.",
    "x-router-predicted-latency-ms": "The last token's predicted time, from arrival.",
    IGNORED_TOOLS_HEADER: "The types of the hosted tools that were left out, if any were.",
}
_CHAT_BODY = {
    "type": "object",
    "description": "OpenAI's other fields work too.",
    "required": ["model", "messages"],
    "properties": {
        "model": {"type": "string", "description": "A model, or `model:class`."},
        "messages": {"type": "array", "items": {"type": "object"}, "minItems": 1},
        "stream": {"type": "boolean"},
    },
}
_ABOUT_RESPONSES_API = """\
The same budgets, routing and failover as chat, on every backend. Takes text and images, \
instructions, tools that the client runs, structured output and reasoning.

No response is stored. `previous_response_id`, `conversation`, `background`, `prompt` and files \
get a 400 with the code `unsupported_parameter`."""
_RESPONSE = {
    "id": "resp_5f0c",
    "object": "response",
    "created_at": 1767225600,
    "status": "completed",
    "model": "chat",
    "output": [
        {
            "id": "msg_9a41",
            "type": "message",
            "status": "completed",
            "role": "assistant",
            "content": [{"type": "output_text", "text": "Hi there.", "annotations": []}],
        }
    ],
    "usage": {"input_tokens": 10, "output_tokens": 3, "total_tokens": 13, "cost": 0.0},
}
_ABOUT_RESPONSE = "OpenAI's response object. `usage.cost` is the metered USD of all attempts."
_ABOUT_EVENTS = (
    "With `stream`: OpenAI's events, from `response.created` to `response.completed` or "
    "`response.incomplete`. A failure ends with `error` and then `response.failed`."
)
_ABOUT_MESSAGES_API = """\
The same budgets, routing and failover as chat, on every backend. Takes text and images, tools \
that the client runs, thinking and structured output."""
_MESSAGE = {
    "id": "msg_9a41",
    "type": "message",
    "role": "assistant",
    "model": "chat",
    "content": [{"type": "text", "text": "Hi there."}],
    "stop_reason": "end_turn",
    "stop_sequence": None,
    "usage": {"input_tokens": 10, "cache_read_input_tokens": 0, "output_tokens": 3, "cost": 0.0},
}
_ABOUT_MESSAGE = "Anthropic's message object. `usage.cost` is the metered USD of all attempts."
_ABOUT_MESSAGE_EVENTS = (
    "With `stream`: Anthropic's events, from `message_start` to `message_stop`. "
    "A failure ends with `error`."
)
_ABOUT_COUNT = "An estimate, from the tokens per byte that the model's backends have reported."
# The operations that are passed on as they are: a summary and an example for each.
_PASSED_ON: dict[str, tuple[str, Json]] = {
    "/v1/completions": ("Text completions, routed by budget", {"prompt": "Hello"}),
    "/v1/embeddings": ("Embeddings, routed by budget", {"input": ["Hello"]}),
    "/v1/rerank": ("Rank documents. Also at /v2/rerank", {"query": "Hi", "documents": ["Hello"]}),
    "/v1/score": ("Score pairs of texts", {"queries": "Hi", "documents": ["Hello"]}),
    "/tokenize": ("A prompt's token ids. Not billed", {"prompt": "Hello"}),
    "/detokenize": ("The text of token ids. Not billed", {"tokens": [19556]}),
}
_PASSED_ON_BODY = {
    "type": "object",
    "description": "The fields and the answer are vLLM's.",
    "properties": {"model": {"type": "string", "description": "Needed if there are several."}},
}


def describe_completion_routes(document: Json) -> Json:
    """Add these routes to FastAPI's document."""
    requests = (ResponsesRequest, MessagesRequest, CountTokensRequest)
    (routing, provider, *_), schemas = msgspec.json.schema_components(
        (Routing, Provider, *requests), ref_template="#/components/schemas/{name}"
    )
    responses_body, messages_body, count_body = (schemas.pop(it.__name__) for it in requests)
    components = document.setdefault("components", {})
    components.setdefault("schemas", {}).update(schemas)
    components["securitySchemes"] = {
        "key": {"type": "http", "scheme": "bearer"},
        "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
    }
    document["security"] = [{"key": []}, {"x-api-key": []}, {}]

    shared = {"routing": routing, "provider": provider}
    hello = {"messages": [{"role": "user", "content": "Hello"}]}
    chat = _operation(_CHAT_BODY, shared, hello)
    responses = _operation(responses_body, shared, {"input": "Hello"})
    responses["description"] = _ABOUT_RESPONSES_API
    responses["responses"]["200"]["content"] = _content(_ABOUT_RESPONSE, _RESPONSE, _ABOUT_EVENTS)
    messages = _operation(messages_body, shared, hello | {"max_tokens": 256}, "Anthropic")
    messages["description"] = _ABOUT_MESSAGES_API
    messages["responses"]["200"]["content"] = _content(
        _ABOUT_MESSAGE, _MESSAGE, _ABOUT_MESSAGE_EVENTS
    )
    count = _operation(count_body, shared, hello, "Anthropic")
    count["responses"]["200"] = {
        "description": "The prompt's size.",
        "content": _content(_ABOUT_COUNT, {"input_tokens": 12}),
    }
    routes = (
        ("/v1/chat/completions", "OpenAI's chat API, routed by budget", chat),
        ("/v1/responses", "OpenAI's Responses API, stateless, routed by budget", responses),
        ("/v1/messages", "Anthropic's Messages API, routed by budget", messages),
        ("/v1/messages/count_tokens", "The tokens in a Messages prompt, counted locally", count),
        ("/v1/route", "The decision for a chat request, without sending it", chat),
        *(
            (path, summary, _operation(_PASSED_ON_BODY, shared, example, "vLLM"))
            for path, (summary, example) in _PASSED_ON.items()
        ),
    )
    paths = {path: {"post": {"summary": summary, **post}} for path, summary, post in routes}
    return document | {"paths": paths | document["paths"]}


def _content(about: str, example: Json, about_events: str = "") -> Json:
    schema = {"type": "object", "description": about}
    content: Json = {"application/json": {"schema": schema, "example": example}}
    if about_events:
        content["text/event-stream"] = {"schema": {"type": "string", "description": about_events}}
    return content


def _operation(body: Json, shared_fields: Json, prompt: Json, api: str = "OpenAI") -> Json:
    schema = body | {"properties": body["properties"] | shared_fields}
    errors_like = "Anthropic" if api == "Anthropic" else "OpenAI"
    schema.pop("title", None)
    example = {"model": "chat", **prompt, "routing": {"latency_ms": 1500}}
    headers = {**LIMIT_HEADERS, CLASS_HEADER: "class"}
    return {
        "tags": [api],
        "parameters": [
            {
                "name": header.decode(),
                "in": "header",
                "description": f"The same as `routing.{field}`.",
                "schema": {"type": "string" if field == "class" else "number"},
            }
            for header, field in headers.items()
        ],
        "requestBody": {
            "required": True,
            "content": {"application/json": {"schema": schema, "example": example}},
        },
        "responses": {
            "200": {
                "description": "The answer.",
                "headers": {
                    name: {"description": about, "schema": {"type": "string"}}
                    for name, about in REPLY_HEADERS.items()
                },
            },
            "default": {"description": f"An error in {errors_like}'s shape, with a stable `code`."},
        },
    }
