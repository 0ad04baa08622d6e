"""Gets each prompt the embeddings of its next picture, once its prefill has come near.

So a picture that lies in a cached prefix is never encoded, and a preempted request asks again.
"""

import threading
from bisect import bisect_right

from lucebox.runtime.image_encoder import MAX_HELD_PICTURES, Encoding, ImageEncoder
from lucebox.runtime.images import PromptImage, ReadyImage
from lucebox.runtime.request import Request


class ImageFeed:
    """Only the engine's thread calls it."""

    def __init__(
        self, encoder: ImageEncoder, row_token: int, look_ahead: int, wakeup: threading.Event
    ) -> None:
        """A picture is asked for `look_ahead` positions early. `wakeup` is set when it is ready."""
        self._encoder = encoder
        self._row_token = row_token
        self._look_ahead = look_ahead
        self._wakeup = wakeup
        self._encodings: dict[bytes, Encoding] = {}  # by the picture's digest
        self._queue: list[Request] = []  # Those that found no room for their picture, in order.

    def update(self, running: list[Request]) -> None:
        """Tells each request how far it can compute, and drops what none of them needs."""
        # The queue goes first, or two prompts of many pictures would keep out all others.
        in_turn = [*(request for request in self._queue if request in running), *running]
        self._queue = []
        next_images = {request: _next_images(request) for request in in_turn if request.images}
        wanted = {
            images[0].picture.digest
            for request, images in next_images.items()
            if images and self._is_near(request, images[0])
        }
        for digest in self._encodings.keys() - wanted:
            self._encodings.pop(digest).is_cancelled = True
        failed = set()
        for request, images in next_images.items():
            try:
                self._supply(request, images)
            except Exception as error:
                request.fail(error)
                failed.add(images[0].picture.digest)
        for digest in failed:  # A later request tries again.
            self._encodings.pop(digest, None)

    def _supply(self, request: Request, images: list[PromptImage]) -> None:
        request.ready_image = None
        request.waits_at = None
        if not images:
            return
        image, *later = images
        encoding = self._encoding_for(request, image)
        if encoding and encoding.embeddings.done():
            request.ready_image = ReadyImage(image, encoding.embeddings.result(), self._row_token)
            request.waits_at = later[0].start if later else None
        else:
            request.waits_at = max(image.start, request.computed_len)

    def _encoding_for(self, request: Request, image: PromptImage) -> Encoding | None:
        if not self._is_near(request, image):
            return None
        digest = image.picture.digest
        if digest not in self._encodings:
            if len(self._encodings) == MAX_HELD_PICTURES:
                self._queue.append(request)
                return None
            request.start_step()  # The time that it takes is part of the prefill's.
            encoding = self._encodings[digest] = self._encoder.start(image.picture)
            encoding.embeddings.add_done_callback(lambda _: self._wakeup.set())
        return self._encodings[digest]

    def _is_near(self, request: Request, image: PromptImage) -> bool:
        return image.start - request.computed_len <= self._look_ahead


def _next_images(request: Request) -> list[PromptImage]:
    """Returns the first two of its pictures that are not all computed."""
    first = bisect_right(request.images, request.computed_len, key=lambda image: image.end)
    return request.images[first : first + 2]
