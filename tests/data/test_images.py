"""`prepare` keeps a row's images unasked, in a form that verl's dataset reads."""

import io
from types import SimpleNamespace

import datasets
import pytest
from PIL import Image
from verl.utils.dataset.rl_dataset import RLHFDataset

from support import tiny
from support.commands import png
from verl_brorl.errors import UsageError

ONE, TWO = png(1), png(2)


def as_verl_reads(row):
    """The question's parts in order: text, the bytes of an image's pixels, or its address."""
    keys = SimpleNamespace(image_key="images", video_key="videos", audio_key="audios", processor=True)
    (message,) = RLHFDataset._build_messages(keys, row, "prompt")
    parts = [part.get("text") or part["image"] for part in message["content"]]
    return [part.split("\n")[0] if isinstance(part, str) else part.tobytes() for part in parts]


def pixels(data):
    return Image.open(io.BytesIO(data)).tobytes()


@pytest.mark.parametrize(
    ("problem", "cells", "parts"),
    [
        ("<image>Find x.", {"images": [{"bytes": ONE, "path": None}]}, [ONE, "Find x."]),
        ("Is <image> like <image>?", {"Images": [ONE, TWO]}, ["Is ", ONE, " like ", TWO, "?"]),
        ("Find x.", {"screenshot": {"bytes": ONE, "path": "1.png"}}, [ONE, "Find x."]),
        ("Find x.", {"image_10": TWO, "image_2": ONE, "image_3": None}, [ONE, TWO, "Find x."]),
        ("Find x.", {"image": ONE, "solution_image": TWO}, [ONE, "Find x."]),
        ("Find x.", {"image_url": "https://example.org/1"}, ["https://example.org/1", "Find x."]),
    ],
)
def test_images_are_kept(convert, tmp_path, problem, cells, parts):
    rows = [{"problem": problem, "answer": "3"} | cells, {"problem": "2 + 2?", "answer": "4"}]
    (row, without), _ = convert(str(tiny.save_rows(tmp_path / "source.parquet", rows)))
    assert as_verl_reads(row) == [pixels(part) if isinstance(part, bytes) else part for part in parts]
    assert (without["images"], "<image>" in without["prompt"][0]["content"]) == (None, False)


def test_a_path_starts_from_the_source_and_a_missing_file_is_named(convert, save, tmp_path):
    (tmp_path / "1.png").write_bytes(ONE)
    rows, summary = convert(save('problem,answer,image\nFind x.,3,1.png\nFind y.,4,"[""2.png""]"\n', "source.csv"))
    assert [row["images"] for row in rows] == [[str(tmp_path / "1.png")], ["2.png"]]
    assert [count for count, warning in summary.warnings if "not here" in warning] == [1]


@pytest.mark.costly
@pytest.mark.parametrize("in_verls_format", [False, True])
def test_a_data_set_whose_images_arrive_opened(convert, tmp_path, in_verls_format):
    row = {"problem": "<image>Find x.", "answer": "3"}
    if in_verls_format:
        row = tiny.problem(2, prompt=[{"role": "user", "content": "<image>Find x."}])
    table = datasets.Dataset.from_list([row | {"images": [Image.open(io.BytesIO(ONE))]}])
    table.to_parquet(tmp_path / "geo/train.parquet")
    (row,), _ = convert(str(tmp_path / "geo"))
    assert as_verl_reads(row) == [pixels(ONE), "Find x."]


@pytest.mark.parametrize(
    ("cells", "columns", "cure"),
    [
        ({"images": [ONE, TWO]}, {}, "for each <image>"),
        ({"images": [ONE]}, {"context": "images"}, "Remove --context-column"),
        ({"image": "1.png", "decoded_image": ONE}, {}, "--ignore-column image"),
        ({"images": [ONE], "videos": ["1.mp4"]}, {}, "--keep-column videos"),
    ],
)
def test_what_is_ambiguous_stops_it(convert, tmp_path, cells, columns, cure):
    source = tiny.save_rows(tmp_path / "source.parquet", [{"problem": "<image>Find x.", "answer": "3"} | cells])
    with pytest.raises(UsageError, match=cure):
        convert(str(source), columns)
