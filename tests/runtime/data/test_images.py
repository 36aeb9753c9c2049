"""From records with images to tokens, positions and pixels. transformers' processor is the oracle."""

import base64
import errno
import gc
import io
import json
import os
import re
import socket
import struct
import threading
import unicodedata
import weakref
import zlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import PIL.Image
import PIL.ImageOps
import pyarrow
import pyarrow.parquet
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.corpora import backend, chat, documents, jsonl, load, say, write_qwen_tokenizer
from tests.support.photos import PROCESSOR, add_processor, data_uri, encoded, photo, write_image_tokenizer
from trainer_runtime.data import DataOptions, load_corpus, pack_rows
from trainer_runtime.data.command import make_data_command
from trainer_runtime.data.formats.files import DataFile, Selection
from trainer_runtime.data.formats.sources import DataSource
from trainer_runtime.data.images import decoding
from trainer_runtime.data.images.paths import ImageFolders
from trainer_runtime.data.images.processor import ImageProcessor
from trainer_runtime.data.problems import BadRecord
from trainer_runtime.data.tokens.in_memory import RecordTokenizer
from trainer_runtime.errors import UserError

CAT, DOG = encoded(photo(37, 21)), encoded(photo(17, 50))  # of 3 x 5 and 6 x 2 tokens
SLOT = {"type": "image"}
ANSWER = say("assistant", "A cat.")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_image_tokenizer(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return add_processor(write_qwen_tokenizer(tmp_path_factory.mktemp("qwen")))


@pytest.fixture(autouse=True)
def pictures(tmp_path, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("something was fetched"))
    (tmp_path / "cat.png").write_bytes(CAT)
    (tmp_path / "dog.png").write_bytes(DOG)


def text(words):
    return {"type": "text", "text": words}


def asking(content, **more):
    return chat(say("user", content), ANSWER, **more)


def about(*images, words="What?"):
    return asking("<image>" * len(images) + words, images=list(images))


def only_row(corpus, expanded_len=None):
    epoch = pack_rows(corpus, False, expanded_len or corpus.seq_len).epoch()
    assert len(epoch) == 1
    return epoch.row(0)


def patches(image):
    """A row's image as transformers' processor gives it."""
    values = image.levels[np.arange(3), image.pixels()].reshape(image.rows, 2, 4, image.columns, 2, 4, 3)
    return values.transpose(0, 3, 1, 4, 6, 2, 5)[:, :, :, :, :, None].repeat(2, 5).reshape(-1, 96)


def oracle(folder, **settings):
    from transformers import Qwen2VLImageProcessorPil

    return Qwen2VLImageProcessorPil.from_pretrained(folder, **settings)


def upright(contents):
    return PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(contents)))


def turned(orientation, format):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    return encoded(photo(41, 23), format, exif=exif)


def saved_in_every_way():
    deep = PIL.Image.fromarray(np.arange(30 * 20, dtype=np.uint16).reshape(30, 20))
    return [
        *(turned(orientation, "JPEG") for orientation in range(1, 9)),
        *(turned(6, format) for format in ("PNG", "WEBP", "TIFF", "AVIF")),
        *(encoded(photo(33, 27, mode=mode)) for mode in ("RGBA", "LA", "L", "1", "P")),
        *(encoded(photo(33, 27, mode="CMYK"), format) for format in ("JPEG", "TIFF")),
        *(encoded(photo(33, 27, mode="P"), format, transparency=3) for format in ("PNG", "GIF")),
        encoded(photo(9, 9), transparency=photo(9, 9).getpixel((0, 0))),
        encoded(photo(64, 40), "JPEG", progressive=True),
        *(encoded(deep, format) for format in ("PNG", "TIFF")),
        *(
            encoded(photo(30, 30), format, save_all=True, append_images=[photo(30, 30, 1)])
            for format in ("GIF", "WEBP", "PNG", "MPO", "TIFF")
        ),
        *(encoded(photo(*size), "BMP") for size in [(1, 1), (3, 200), (20, 12), (36, 28), (300, 170)]),
    ]


def test_photographs_come_out_as_from_the_processor(read, model):
    files = saved_in_every_way()
    corpus = read([about(data_uri(contents)) for contents in files], seq_len=4096)
    for contents, image in zip(files, only_row(corpus).images, strict=True):
        expected = oracle(model)(upright(contents))
        assert [1, 2 * image.rows, 2 * image.columns] == expected["image_grid_thw"][0].tolist()
        np.testing.assert_array_equal(patches(image), expected["pixel_values"])
    remarks = "\n".join(corpus.remarks())
    assert "4 with an image of several frames" in remarks and "2 with a grey image of more than 8" in remarks


def test_a_camera_that_writes_wrong_types_is_still_turned_upright(read):
    tags = struct.pack("<HHI4s", 0x0112, 3, 1, b"\6") + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    contents = encoded(photo(40, 16), "JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0\2\0" + tags + bytes(4))
    assert only_row(read([about(data_uri(contents))])).images[0].pixels().shape == (40, 16, 3)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.integers(30, 6000), st.integers(30, 6000), st.integers(65536, 2**24))
def test_sizes_are_the_processors(width, height, most):
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    rows, columns = ImageProcessor(0, 32, 65536, most, 3, 1, (), ()).grid(width, height)
    assert (32 * rows, 32 * columns) == smart_resize(height, width, 32, 65536, most)


@pytest.mark.parametrize("variables", [{}, {"add_vision_id": True}])
def test_tokens_and_positions_are_those_of_transformers(read, qwen, variables):
    import torch
    from transformers import PreTrainedTokenizerFast
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5Model

    chats = [
        [say("user", [text("Is "), SLOT, SLOT, text(" a cat?")]), ANSWER, say("user", [SLOT]), ANSWER],
        [say("user", "And with no picture?"), ANSWER],
        [say("user", [SLOT, text("\nWhat?")]), ANSWER, say("tool", [SLOT]), ANSWER],
    ]
    files = [[CAT, DOG, CAT], [], [DOG, DOG]]
    records = [chat(*it, images=list(map(data_uri, its))) for it, its in zip(chats, files, strict=True)]
    row = only_row(read(records, qwen, seq_len=2048, chat_template_kwargs=variables, train_on="all"))

    tokenizer, start = PreTrainedTokenizerFast.from_pretrained(qwen), 0
    placeholder = tokenizer.convert_tokens_to_ids("<|image_pad|>")
    tower = SimpleNamespace(config=SimpleNamespace(vision_config=SimpleNamespace(spatial_merge_size=2)))
    tower.get_vision_position_ids = Qwen3_5Model.get_vision_position_ids.__get__(tower)
    for messages, its in zip(chats, files, strict=True):
        grids = [oracle(qwen)(upright(contents))["image_grid_thw"][0].tolist() for contents in its]
        first, *others = tokenizer.apply_chat_template(messages, tokenize=False, **variables).split(
            "<|image_pad|>"
        )
        pads = ("<|image_pad|>" * (rows * columns // 4) for _, rows, columns in grids)
        ids = torch.tensor([tokenizer.encode(first + "".join(map(str.__add__, pads, others)))])
        positions, _ = Qwen3_5Model.get_rope_index(tower, ids, ids == placeholder, torch.tensor(grids))
        own, start = slice(start, start + ids.shape[1]), start + ids.shape[1]
        assert row.tokens[own].tolist() == ids[0].tolist()
        assert row.positions[:, own].tolist() == positions[:, 0].tolist()
    assert start == row.num_tokens and placeholder not in row.targets
    covered = [image.start + n for image in row.images for n in range(image.rows * image.columns)]
    assert covered == np.flatnonzero(row.tokens == placeholder).tolist()


def test_every_form_gives_the_same_document(read, model, tmp_path):
    raw, uri, path = base64.b64encode(CAT).decode(), data_uri(CAT), str(tmp_path / "cat.png")
    question = text("What?")
    parts = [
        *({"type": "image", name: "cat.png"} for name in ("image", "path", "url")),
        {"type": "image", "base64": raw},
        {"image": f"file://{path}"},
        {"type": "image_url", "image_url": {"url": uri, "detail": "high"}},
        {"type": "image_url", "value": "cat.png"},
        {"type": "input_image", "image_url": uri, "detail": "auto"},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": raw}},
        {"inlineData": {"mimeType": "image/png", "data": raw}},
    ]
    turns = [{"from": "human", "value": "<image>What?"}, {"from": "gpt", "value": "A cat."}]
    records = [
        *(about(it) for it in ["cat.png", path, uri, raw, {"bytes": None, "path": path}, {"bytes": raw}]),
        *(asking([part, question]) for part in parts),
        asking([SLOT | {"text": None, "index": 0}, question | {"index": None}], images=["cat.png"]),
        asking([parts[0], question], images=["cat.png"]),
        asking("What?", image="cat.png", image_url="https://example.invalid/cat.png"),
        asking("<|vision_start|><|image_pad|><|vision_end|>What?", images='["cat.png"]'),
        chat(say("user", "What?", images=[raw]), ANSWER),
        {"conversations": turns, "image": "cat.png"},
        {"instruction": "<image>What?", "input": "", "output": "A cat.", "images": ["cat.png"]},
        {"query": "What?", "response": "A cat.", "images": "cat.png"},
        {"prompt": [say("user", "What?")], "completion": [ANSWER], "images": ["cat.png"]},
        {"prompt": "What?", "completion": "A cat.", "image": "cat.png"},
    ]
    corpus = read(records)
    first, *others = documents(corpus)
    assert others == [first] * (len(records) - 1)
    assert corpus.remarks() == ["1 distinct image of 15 tokens"]

    expected = read([about("cat.png")]).fingerprint
    assert read('Question,Answer,Image\nWhat?,A cat.,"[""cat.png""]"\n', name="a.csv").fingerprint == expected
    (tmp_path / "named.jsonl").write_text(jsonl([asking("<image>What?", photo="cat.png")]))
    source = f"{tmp_path}/named.jsonl,field.images=photo,format=chat_template"
    assert load(source, model).fingerprint == expected


def test_only_an_unread_image_is_refused_and_its_remedies_work(read, model, tmp_path):
    path = tmp_path / "photos.parquet"
    record = asking("What?", sound=b"RIFF\0\0\0\0WAVE", photo={"bytes": CAT, "path": None})
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), path)
    with pytest.raises(UserError, match=r"field\.images=photo"):
        load(path, model)
    assert load(f"{path},field.images=photo", model).images
    assert not load(path, model, data_fields="messages").images
    assert not read([asking("<img>cat.png</img>", images=[]), asking("What?", cover="cat.png")]).images


@pytest.mark.parametrize(
    "column",
    [
        {"image": {"bytes": CAT, "path": "elsewhere.png"}},
        {"image": {"bytes": None, "path": "cat.png"}},
        {"images": [{"bytes": CAT, "path": None}]},
        {"images": [CAT]},
    ],
)
def test_image_columns_of_parquet(read, column):
    records, file = [asking("What?"), asking("What?")], io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([records[0] | column, records[1]]), file)
    expected = read([about("cat.png"), records[1]])
    assert read(file.getvalue(), name="a.parquet").fingerprint == expected.fingerprint


def test_a_placeholder_without_images_stays_text(read, model):
    corpus = read([asking("Is <image> a tag of SVG?"), asking([SLOT, text("<image>")], images=["cat.png"])])
    first, second = (backend(model).decode(corpus.read(it)[0], False) for it in corpus.index)
    assert "<image> a tag" in first and "<|vision_end|><image>" in second
    assert any("kept as text" in remark for remark in corpus.remarks())


def test_a_user_who_spells_the_image_token_adds_no_image(read, qwen):
    row = only_row(read([about("cat.png", words="Is <|image_pad|> a token?")], qwen, seq_len=512))
    assert np.count_nonzero(row.tokens == row.tokens[row.images[0].start]) == 15


def test_each_turn_of_a_rewritten_history_has_the_images_before_it(read):
    turns = [say("user", "<image>"), say("assistant", "Yes.", reasoning_content="Hm.")]
    corpus = read([chat(*turns, *turns, images=["cat.png", "dog.png"])], chat_template="qwen3")
    assert [[it.tokens for _, it in corpus.read(document)[2]] for document in corpus.index] == [
        [15],
        [15, 12],
    ]


def bomb(side):
    header = b"IHDR" + struct.pack(">II", side, side) + CAT[24:29]
    return CAT[:12] + header + struct.pack(">I", zlib.crc32(header)) + CAT[33:]


BAD = [
    (about("gone.png"), "is missing. There is no file gone.png in "),
    (about("C:\\Users\\me\\cat.png"), "is missing"),
    (about("a\0b\ud800"), "is missing"),
    (about("pipe"), "is missing"),
    (about("."), "is missing"),
    (about("data.jsonl"), "no known format"),
    (about(data_uri(b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n")), "no known format"),
    (about(data_uri(b"version https://git-lfs.github.com/spec/v1")), "git lfs pull"),
    (about(data_uri(CAT[:-200])), "is damaged"),
    (about(data_uri(encoded(photo(64, 64), "JPEG")[:-900])), "is damaged"),
    (about("data:image/png;base64,A"), "not valid base64"),
    *((about(data_uri(bomb(side))), "limit of 67,108,864 pixels") for side in (8200, 10_000, 60_000)),
    (about("large"), "limit of 256.00 MB"),
    (about(data_uri(encoded(photo(1, 201)))), "200 times as long"),
    (about("https://example.invalid/cat.png"), "URL, which is never fetched"),
    (about("s3://bucket/cat.png"), "URL, which is never fetched"),
    (about(7), "must be a path"),
    (asking([{"type": "input_image", "file_id": "file-1"}]), "neither a path nor its contents"),
    (asking("<image><image>", images=["cat.png"]), "1 image and 2 placeholders"),
    (asking("<image>", images=["cat.png", "dog.png"]), "2 images and 1 placeholder"),
    (asking("<image>", images=[]), "0 images and 1 placeholder"),
    (asking([SLOT]), "0 images and 1 placeholder"),
    (asking("<image>", image_path="cat.png"), "field.images=image_path"),
    (asking("Is <image 1> a cat?", image_1="cat.tif"), "field.images=image_1"),
    ({"question": "What?", "answer": "A cat.", "file_name": "cat.png"}, "field.images=file_name"),
    (asking("What?", img_path="cat.png"), "field.images=img_path"),
    (asking("What?", photo=data_uri(CAT)), "field.images=photo"),
    ({"prompt": "<image>What?", "completion": "A cat.", "photo": "cat.png"}, "field.images=photo"),
    (asking("Picture 1: <img>cat.png</img>What?"), "in <img> tags"),
    (chat(say("user", "Draw."), say("assistant", "<image>"), images=["cat.png"]), "an assistant's turn"),
    (about("cat.png", words="\ufdd1"), "each of its images once"),
    (asking("<video>", videos=["cat.mp4"]), "'videos' content"),
    (asking([{"type": "video", "video": "cat.mp4"}]), "'video' content"),
    (asking([{"type": "video_url", "video_url": {"url": "cat.mp4"}}]), "'video_url' content"),
    (about(data_uri(b"ftyp", "video/mp4")), "'video/mp4' content"),
    ({"text": "A cat.", "image": "cat.png"}, "is not a chat"),
]


@pytest.mark.filterwarnings("ignore:Image size")
def test_a_bad_record_is_named_or_skipped_on_request(read, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with (tmp_path / "large").open("wb") as file:
        file.truncate(decoding.MAX_IMAGE_BYTES + 1)
    good = about("dog.png")
    for record, cause in BAD:
        with pytest.raises(UserError, match=f"data.jsonl:2: .*{re.escape(cause)}"):
            read(f"{json.dumps(good)}\n{json.dumps(record)}\n")
    lines = "\n".join(map(json.dumps, [*(record for record, _ in BAD), good]))
    corpus = read(lines, skip_bad_records=True)
    assert corpus.fingerprint == read([good]).fingerprint
    assert sum(tally.count for tally in corpus.tallies if tally.dropped) == len(BAD)


@pytest.mark.parametrize("more", [{"rejected_response": "A dog."}, {"question": "Who?", "answer": "Tom."}])
def test_the_fields_that_a_refusal_names_include_the_images(read, more):
    with pytest.raises(UserError) as refusal:
        read([about("cat.png") | more])
    fields = re.search(r"--data-fields ([\w,=]+)", str(refusal.value))[1]
    assert read([about("cat.png") | more], data_fields=fields).images


def test_a_trainer_without_a_tower_refuses_or_skips_images(read, model, tmp_path):
    expected = read([asking("Who?")]).fingerprint
    read([about("cat.png"), asking("Who?")])

    def without_tower(**options):
        build = {"seq_len": 32768, "vocab_size": 50_000, "takes_images": False}
        return load_corpus([tmp_path / "data.jsonl"], model, **build, options=DataOptions(**options))

    with pytest.raises(UserError, match=r"data.jsonl:1: it has an image.*--images"):
        without_tower()
    assert without_tower(skip_bad_records=True).fingerprint == expected


def test_a_path_is_relative_to_its_file_or_else_to_the_working_folder(read, tmp_path, monkeypatch):
    (working := tmp_path / "working" / "my pets").mkdir(parents=True)
    monkeypatch.chdir(working.parent)
    for name in ("../cat.png", "[1], *%20.jpg", unicodedata.normalize("NFD", "é.png")):
        (working / name).write_bytes(DOG)
    corpus = read([about("cat.png", "my pets\\[1], *%20.jpg", " my pets/é.png")])
    assert [image.tokens for _, image in corpus.read(corpus.index[0])[2]] == [15, 12, 12]


def test_a_data_set_from_the_hub_names_no_file_outside_it(tmp_path):
    for folder in ("snapshot/data", "snapshot/images", "working"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / f"{folder[-4:]}.png").write_bytes(CAT)
    selection = Selection(DataSource(name="some/pets"))
    file = DataFile(tmp_path / "snapshot/data/a.json", "json", "", selection, "some/pets/data/a.json")
    folders = ImageFolders.of(file, [tmp_path / "working"])
    for name in ("data.png", "images/ages.png", "../images/ages.png", "king.png"):
        assert folders.find(name).read_bytes() == CAT
    outside = (
        str(tmp_path / "cat.png"),
        "../../cat.png",
        "..\\..\\cat.png",
        str(tmp_path / "working/king.png"),
    )
    for name in outside:
        with pytest.raises(BadRecord, match="leads out"):
            folders.find(name)
    with pytest.raises(BadRecord, match="missing"):
        folders.find("../cat.png")


def test_a_changed_image_is_seen_through_the_cache(read, tmp_path):
    path, records = tmp_path / "cat.bmp", [about("cat.bmp")]
    path.write_bytes(original := encoded(photo(37, 21), "BMP"))
    before, status = read(records), path.stat()
    path.write_bytes(encoded(photo(37, 21, 1), "BMP"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert read(records).fingerprint != before.fingerprint
    with pytest.raises(UserError, match=r"cat\.bmp has changed"):
        only_row(before).images[0].pixels()
    path.write_bytes(original)
    assert read(records).fingerprint == before.fingerprint
    path.unlink()
    assert read([*records, asking("Who?")], skip_bad_records=True).images is None
    path.write_bytes(original)
    assert read([*records, asking("Who?")], skip_bad_records=True).images


def test_a_disk_that_fails_for_a_while_drops_no_record(read, monkeypatch):
    def failing(path, *arguments, opened=Path.open, **keywords):
        if path.name == "cat.png":
            raise OSError(errno.EIO, "Input/output error")
        return opened(path, *arguments, **keywords)

    records = [about("cat.png"), asking("Who?")]
    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"Cannot read .*cat\.png"):
        patch.setattr(Path, "open", failing)
        read(records, skip_bad_records=True)
    assert read(records, skip_bad_records=True).images


def test_unchanged_images_are_not_checked_again_and_text_ignores_the_processor(read, tmp_path, monkeypatch):
    folder = write_image_tokenizer(tmp_path / "model")
    entry, plain = (read(it, folder).entry for it in ([about("cat.png")], [asking("Who?")]))
    monkeypatch.setattr(PIL.Image, "open", None)
    assert read([about("cat.png")], folder).entry.folder == entry.folder
    (folder / "preprocessor_config.json").unlink()
    assert read([asking("Who?")], folder, max_pixels=9).entry.folder == plain.folder
    with pytest.raises(UserError, match=r"has no preprocessor_config\.json"):
        read([about("cat.png")], folder)


def test_max_pixels_and_the_processors_other_layouts(read, tmp_path):
    def pixels(folder, **options):
        return patches(only_row(read([about("cat.png")], folder, seq_len=128, **options)).images[0])

    folder = write_image_tokenizer(tmp_path / "model")
    expected = oracle(folder, max_pixels=500)(upright(CAT))["pixel_values"]
    np.testing.assert_array_equal(pixels(folder, max_pixels=500), expected)
    np.testing.assert_array_equal(pixels(add_processor(folder, max_pixels=500)), expected)
    nested = PROCESSOR | {"do_normalize": False, "resample": 2}
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": nested}))
    np.testing.assert_array_equal(pixels(folder), oracle(folder)(upright(CAT))["pixel_values"])
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": {"patch_size": 16}}))
    with pytest.raises(UserError, match="patch_size is not the vision tower's"):
        pixels(folder)


def test_truncation_never_cuts_an_image(read):
    records = [chat(*about("cat.png")["messages"] * 2, images=["cat.png", "dog.png"])]
    whole = read(records)
    _, (second, _) = whole.read(whole.index[0])[2]
    for limit in (second + 1, second + 12):
        row = only_row(read(records, seq_len=limit, overlong="truncate"))
        assert (row.num_tokens, len(row.images)) == (second, 1)
    with pytest.raises(UserError, match="Its images take 27, and a lower --max-pixels"):
        read(records, seq_len=second)


def test_prefixes_are_shared_only_over_the_same_images(read, tmp_path):
    (tmp_path / "copy.png").write_bytes(CAT)
    (tmp_path / "twin.png").write_bytes(encoded(photo(37, 21, 1)))
    names = ["cat.png", "twin.png", "copy.png", data_uri(CAT)]
    corpus = read([about(name, words=f"{n}?") for n, name in enumerate(names)], seq_len=256)
    shared, plain = only_row(corpus, 512), only_row(corpus)
    assert len(shared.images) == 2

    def contents(row, sources):
        values = row.tokens.astype(float)
        for image in row.images:
            values[image.start : image.start + 15] = patches(image).reshape(15, -1).sum(axis=1)
        stacked = np.vstack([values[sources[: row.num_tokens]], row.positions[:, : row.num_tokens]])
        parts = np.split(stacked, corpus.index["length"][row.members].cumsum()[:-1], axis=1)
        return {member: part.tolist() for member, part in zip(row.members.tolist(), parts, strict=True)}

    assert contents(shared, shared.inputs["sources"]) == contents(plain, np.arange(256))


def test_an_image_is_shared_whole_or_not_at_all(read, model):
    pad = json.loads((model / "config.json").read_text())["image_token_id"]
    corpus = read([{"input_ids": [1, 2, pad, it, 5], "images": ["cat.png"]} for it in (3, 4)], seq_len=64)
    assert [image.start for image in only_row(corpus, 128).images] == [2, 19]


def test_pairs_share_their_prompts_images(read):
    rejected = say("assistant", "A dog.")
    records = [
        {"prompt": [say("user", [SLOT, text("What?")])], "chosen": [ANSWER], "rejected": [rejected]},
        {"question": "What?", "chosen": "A cat.", "rejected": "A dog."},
        {"prompt": "<image>What?", "chosen": "A cat.", "rejected": "A dog."},
        asking("<image>What?", rejected_response="A dog."),
        {"chosen": [say("user", "What?"), ANSWER], "rejected": [say("user", "What?"), rejected]},
    ]
    corpus = read([it | {"images": ["cat.png"]} for it in records], seq_len=512, pair_room=1024)
    assert documents(corpus) == documents(corpus)[:2] * len(records)
    assert documents(corpus)[0][0] == documents(read([about("cat.png")]))[0][0]
    assert len(only_row(corpus, 1024).images) == 1
    with pytest.raises(UserError, match="images of its own"):
        read([records[3] | {"images": ["cat.png"], "rejected_images": ["dog.png"]}], pair_room=65536)


def test_held_out_chats_overlap_only_with_the_same_image(read):
    trained, held_out = (
        read([about("dog.png"), about("cat.png")]),
        [about(data_uri(encoded(photo(17, 50, 1))))],
    )
    assert "also in" not in str(read(held_out).noting_overlap(trained).remarks())
    assert "1 also in" in str(read([about("cat.png")]).noting_overlap(trained).remarks())


def test_rows_decode_on_other_threads_and_keep_no_pixels(read, monkeypatch):
    epoch, decode, threads = (
        read([about("cat.png", "dog.png")]).pack(False).epoch(),
        decoding.Image.pixels,
        [],
    )
    monkeypatch.setattr(
        decoding.Image, "pixels", lambda it: threads.append(threading.get_ident()) or decode(it)
    )
    row = epoch.row(0, decode_now=False)
    assert not threads
    taken = weakref.ref(row.images[0].pixels())
    for _ in range(2):  # a row may be run again
        assert row.images[1].pixels().shape == (48, 16, 3)
    gc.collect()
    assert taken() is None and len(threads) == 3 and threading.get_ident() not in threads


def test_records_in_memory_give_the_documents_of_a_file(read, model, tmp_path, monkeypatch):
    corpus = read([about("cat.png", "dog.png") | {"weight": 0.5}])
    monkeypatch.chdir(tmp_path)
    tokenize = RecordTokenizer(model, 50_000, DataOptions())
    tokens, labels, _ = corpus.read(corpus.index[0])
    (first,) = tokenize([about("cat.png", tmp_path / "dog.png") | {"weight": 0.5}])
    assert len(first["weights"]) == len(tokens)
    for document in [first, *tokenize([about(upright(CAT), DOG), about(*first["images"])])]:
        assert (document["input_ids"].tolist(), document["labels"].tolist()) == (
            tokens.tolist(),
            labels.tolist(),
        )
        for image, expected in zip(document["images"], only_row(corpus).images, strict=True):
            np.testing.assert_array_equal(image.pixels(), expected.pixels())
    with pytest.raises(UserError, match=r"records\[1\]: an image is missing"):
        tokenize([about("cat.png"), about("gone.png")])


def test_the_data_command_shows_images_and_prints_records_that_read_the_same(read, model, tmp_path):
    corpus = read([about("cat.png", data_uri(DOG)), asking("Who?")], seq_len=256)
    command = make_data_command(default_row=lambda *_: 256)
    shown = CliRunner().invoke(command, [str(model), str(tmp_path / "data.jsonl")]).stdout
    assert f"image 1, {tmp_path}/cat.png: 37 x 21 pixels, read as 40 x 24 in 15 tokens\n" in shown
    assert "<|vision_start|><|image_pad|> x 12 <|vision_end|>What?" in shown
    printed = CliRunner().invoke(command, [str(model), str(tmp_path / "data.jsonl"), "--jsonl"]).stdout
    assert read(printed, seq_len=256).fingerprint == corpus.fingerprint
