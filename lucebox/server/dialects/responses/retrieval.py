"""Serves the routes that read or delete a stored response."""

from typing import Literal, TypeVar

from pydantic import BaseModel, Field, ValidationError
from starlette.requests import Request
from starlette.responses import Response

from lucebox.errors import RequestError, first_problem
from lucebox.server.dialects.responses import response as api
from lucebox.server.dialects.responses.store import ResponseStore
from lucebox.server.http.writer import json_response

QueryT = TypeVar("QueryT", bound=BaseModel)


class RetrieveQuery(BaseModel):
    stream: bool = False


class PageQuery(BaseModel):
    after: str = ""
    limit: int = Field(20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"


def retrieve(store: ResponseStore, request: Request) -> Response:
    if _query(RetrieveQuery, request).stream:
        raise RequestError("a stored response cannot be streamed again", "stream")
    return Response(store.get(request.path_params["id"]).json, media_type="application/json")


def delete(store: ResponseStore, request: Request) -> Response:
    response_id = request.path_params["id"]
    store.delete(response_id)
    return json_response(api.DeletedResponse(id=response_id, object="response", deleted=True))


def list_input_items(store: ResponseStore, request: Request) -> Response:
    options = _query(PageQuery, request)
    items = store.get(request.path_params["id"]).input_items
    if options.order == "desc":
        items = items[::-1]
    if options.after:
        ids = [item.id for item in items]
        if options.after not in ids:
            raise RequestError(f"after: no input item has the id '{options.after}'", "after")
        items = items[ids.index(options.after) + 1 :]
    page = items[: options.limit]
    listing: api.ItemList = {
        "object": "list",
        "data": [item.for_client(with_images=False) for item in page],
        "first_id": page[0].id if page else None,
        "last_id": page[-1].id if page else None,
        "has_more": len(items) > len(page),
    }
    return json_response(listing)


def _query(query_type: type[QueryT], request: Request) -> QueryT:
    try:
        return query_type.model_validate(dict(request.query_params))
    except ValidationError as error:
        problem = first_problem(error)
        raise RequestError(f"{problem.field}: {problem.message}", problem.field) from None
