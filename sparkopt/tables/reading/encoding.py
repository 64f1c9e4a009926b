"""The encoding of a text file, and how to make Spark read it."""

import codecs
import re
from dataclasses import dataclass

from sparkopt.errors import DataError
from sparkopt.tables.names import shown
from sparkopt.tables.reading import sql
from sparkopt.tables.reading.options import setting

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_HIGH_BYTES = bytes(range(128, 256))


@dataclass(frozen=True)
class Encoding:
    codec: str

    def __str__(self) -> str:
        name = self.codec.replace("cp125", "windows-125").replace("-le", "le").replace("-be", "be")
        return name.capitalize() if name.startswith("windows") else name.upper()

    @property
    def wide(self) -> bool:
        """Whether a line break is several bytes, so that Hadoop cannot cut the file into lines."""
        return self.codec.startswith(("utf-16", "utf-32"))

    @property
    def single_byte(self) -> bool:
        return bool(re.match(r"cp(125\d|437|8\d\d)$|iso8859|mac-|koi8", self.codec))

    @property
    def charset(self) -> str:
        """The name for Spark's reader. Spark 4 knows no code page but Latin-1; see `restore`."""
        return "ISO-8859-1" if self.single_byte else str(self)

    def restore(self, value: str) -> str:
        """SQL that turns text read as `charset` into the characters that the file means."""
        if not self.single_byte:
            return value
        pairs = zip(_HIGH_BYTES.decode("latin-1"), self.decode(_HIGH_BYTES), strict=True)
        changes = {read: meant for read, meant in pairs if meant not in (read, "\ufffd")}
        return sql.translate(value, "".join(changes), "".join(changes.values()))

    def decode(self, data: bytes) -> str:
        try:
            text = codecs.getincrementaldecoder(self.codec)("replace").decode(data)
        except UnicodeError as error:
            raise DataError(f"it is not {self} ({error}): correct read.encoding") from None
        return text.removeprefix("\ufeff")


UTF_8, WINDOWS_1252 = Encoding("utf-8"), Encoding("cp1252")


def detect_encoding(head: bytes, given: str | None = None) -> Encoding:
    if given is not None:
        return Encoding(codecs.lookup(given).name.removesuffix("-sig"))
    for mark, codec in _MARKS.items():
        if head.startswith(mark):
            return Encoding(codec)
    start = head[:4096]
    for codec, high, low in (("utf-16-le", 1, 0), ("utf-16-be", 0, 1)):
        if start[high::2].count(0) > len(start) / 4 > 10 * start[low::2].count(0):
            return Encoding(codec)
    if len(re.findall(rb"[\x00-\x08\x0e-\x19]", start)) > max(8, len(start) / 20):
        raise DataError(f"it is not text: name its format, as in {setting('format', 'parquet')}")
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return _code_page(head)
    return UTF_8


def _code_page(head: bytes) -> Encoding:
    text = head.decode("utf-8", "replace")
    broken = text.count("\ufffd")
    if len(re.findall(r"[^\x00-\x7f\ufffd]", text)) >= broken:
        raise mixed_encodings(re.findall(r".{0,20}\ufffd.{0,20}", text)[0])
    # Western words never have four accented letters in a row; words of other scripts do.
    if foreign := re.search(rb"[\x80-\xff]{4,}", head):
        raise DataError(
            f"it is neither UTF-8 nor Windows-1252 (it has the bytes {foreign[0][:6].hex(' ')}): "
            f"name its encoding, as in {setting('encoding', 'windows-1251')}"
        )
    return WINDOWS_1252


def mixed_encodings(example: str) -> DataError:
    return DataError(
        f"{shown(example)} has bytes that are not UTF-8, though other text is: "
        f"save it in one encoding, or accept the damage with {setting('encoding', 'utf-8')}"
    )
