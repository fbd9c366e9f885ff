"""An image that is ready for the server."""

from typing import Self


class Picture(str):
    """A data URI, or bare base64, that can stand wherever a request holds an image.

    It knows its digest and size, so that Warmslot need not read megabytes at each step to tell it from other
    images, and can price a new image by an earlier one of the same size.
    """

    digest: str
    """32 hexadecimal digits, equal only for equal files."""

    size: tuple[int, int]
    """Width and height in pixels."""

    def __new__(cls, text: str, digest: str, size: tuple[int, int]) -> Self:
        picture = super().__new__(cls, text)
        picture.digest, picture.size = digest, size
        return picture

    def __reduce__(self) -> tuple[type[Self], tuple[str, str, tuple[int, int]]]:
        return type(self), (str(self), self.digest, self.size)

    def __deepcopy__(self, _memo: object) -> Self:
        return self
