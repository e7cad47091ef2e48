"""A row's images, from whichever columns hold them, in a form that verl's dataset reads."""

import io
import re
from pathlib import Path
from typing import Any

from PIL import Image

from verl_brorl.files.reading import Record
from verl_brorl.text.cells import is_blank, parse_cell
from verl_brorl.text.prompts import Message, message_text

MARK = "<image>"
_COLUMN = re.compile(r"(?:\w+_)?(?:image|img|figure|diagram|picture|photo)s?(?:_?\d+|_(?:url|path|file)s?)?")
_NUMBERED = re.compile(r"\D+(\d+)")
_OF_THE_ANSWER = re.compile("solution|answer|explanation|rationale")
_ADDRESS = re.compile(r"(?:https?://|file://|data:image/)\S+|.+\.(?:png|jpe?g|gif|bmp|webp|tiff?)", re.I)


def image_columns(cells: Record) -> list[str]:
    """Returns the columns with the question's images: `image_1` and so on, or else one, with bytes if any."""
    names = [name for name, cell in cells.items() if holds_images(name, cell) and not _OF_THE_ANSWER.search(name)]
    numbers = {name: int(match[1]) for name in names if (match := _NUMBERED.fullmatch(name))}
    if numbers:
        return sorted(numbers, key=numbers.__getitem__)
    return sorted(names, key=lambda name: not has_pixels(cells[name]))[:1]


def holds_images(name: str, cell: Any) -> bool:
    """Returns whether a cell holds images: pixels under any name, or paths and URLs under a name such as `image`."""
    if _COLUMN.fullmatch(name):
        items = _nonblank_items(cell)
        return bool(items) and all(has_pixels(item) or _ADDRESS.fullmatch(_address(item)) for item in items)
    return "." not in name and has_pixels(cell)


def has_pixels(cell: Any) -> bool:
    """Returns whether the cell, or its first item, is an image itself rather than the address of one."""
    item = cell[0] if isinstance(cell, list) and cell else cell
    data = item.get("bytes") if isinstance(item, dict) else item
    if not isinstance(data, bytes):
        return isinstance(data, Image.Image)
    try:
        return bool(Image.open(io.BytesIO(data)))
    except OSError:  # a sound, or any other bytes
        return False


def _nonblank_items(cell: Any) -> list[Any]:
    """Returns a cell's items that are not blank, as a list even if it holds only one."""
    cell = parse_cell(cell, refuse=False)
    return [item for item in (cell if isinstance(cell, list) else [cell]) if not is_blank(item)]


def _address(item: Any) -> str:
    """Returns an image item's path or URL, or an empty string if it has none."""
    if isinstance(item, dict):
        item = next((item[key] for key in ("image", "url", "path") if item.get(key)), None)
    return item.strip() if isinstance(item, str) else ""


def read_images(cell: Any, folder: Path) -> list[Any]:
    """Returns a cell's images, as bytes or as addresses. A relative path to a file in `folder` becomes absolute."""
    images: list[Any] = []
    for item in _nonblank_items(cell):
        if has_pixels(item):
            images.append(encode_images(item) if not isinstance(item, bytes) else {"bytes": item, "path": None})
        else:
            address = _address(item)
            images.append(str(folder / address) if is_path(address) and (folder / address).is_file() else address)
    return images


def is_path(image: Any) -> bool:
    """Returns whether the image is given as a file's path, and not as a URL or as bytes."""
    return isinstance(image, str) and not re.match(r"\w+://|data:", image)


def encode_images(cell: Any) -> Any:
    """Returns the cell with its PIL images, as a data set on the Hub gives them, turned back into bytes."""
    if isinstance(cell, list):
        return list(map(encode_images, cell))
    if not isinstance(cell, Image.Image):
        return cell
    from datasets.features.image import image_to_bytes

    return {"bytes": image_to_bytes(cell), "path": None}


def stored_bytes(images: Any) -> int:
    """Returns about how many bytes a row's list of images takes."""
    items = images if isinstance(images, list) else ()
    return sum(len(item.get("bytes") or b"") if isinstance(item, dict) else len(str(item)) for item in items)


def with_marks(messages: list[Message], count: int) -> list[Message]:
    """Returns the messages with `count` `<image>` marks before the question, unless the prompt has marks already."""
    if any(MARK in message_text(message) for message in messages):
        return messages
    first = next(message for message in messages if message["role"] != "system")
    return [each | {"content": MARK * count + each["content"]} if each is first else each for each in messages]
