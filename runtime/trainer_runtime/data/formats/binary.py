"""The value of a binary column of Parquet or Arrow."""

from trainer_runtime.data.formats.streams import UNDECODABLE


class Binary(str):
    """The text in a binary column, which keeps its bytes in case they are an image."""

    contents: bytes

    @classmethod
    def of(cls, contents: bytes) -> "Binary":
        try:
            text = cls(contents.decode())
        except UnicodeDecodeError:
            text = cls(UNDECODABLE)  # an error only if this column is trained on as text
        text.contents = contents
        return text
