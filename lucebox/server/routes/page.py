"""The routes of the page at /."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from lucebox.server.http.body import BodyHandler
from lucebox.server.page import page_response


def page_routes(bodies: BodyHandler) -> list[Route]:
    async def get_page(request: Request) -> Response:
        return page_response()

    return [Route("/", get_page)]
