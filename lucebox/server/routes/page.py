"""The routes of the page at /. None needs a model, so all work while the first one loads."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from lucebox.server.http.body import BodyHandler, Responder
from lucebox.server.http.writer import json_response
from lucebox.server.page.files import PageFiles
from lucebox.server.page.markdown import MarkdownRequest, parse_markdown


class MarkdownResponder(Responder[MarkdownRequest]):
    def respond(self, body: MarkdownRequest) -> Response:
        return json_response(parse_markdown(body.text))


def page_routes(bodies: BodyHandler) -> list[Route]:
    files = PageFiles()

    async def get_page(request: Request) -> Response:
        return files.document()

    async def get_asset(request: Request) -> Response:
        return files.asset(**request.path_params)

    async def post_markdown(request: Request) -> Response:
        return await bodies.handle(request, MarkdownRequest, MarkdownResponder())

    return [
        Route("/", get_page),
        Route("/page/assets/{version}/{name}", get_asset, include_in_schema=False),
        Route("/page/markdown", post_markdown, methods=["POST"]),
    ]
