"""Refusals."""

from warmslot.plugin import RequestError


class ImageError(Exception):
    """What is wrong with an image, as a clause. One image may stand in several parts, so it names none."""

    def __init__(self, problem: str, code: str = "invalid_image") -> None:
        super().__init__(problem)
        self.code = code

    def at(self, part: str) -> RequestError:
        return RequestError(f"`{part}` {self}.", code=self.code, param=part)


class TooLargeError(ImageError):
    def __init__(self, problem: str) -> None:
        super().__init__(problem, "image_too_large")


def invalid(part: str, problem: str) -> RequestError:
    return ImageError(problem).at(part)
