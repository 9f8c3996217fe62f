"""kvops-generate: chats and images as people store them."""

import json
import struct
import warnings
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from kvops.hf.command import images, loading, text
from kvops.hf.command.chats import ChatFormat
from kvops.hf.command.records import Record
from tests.hf.test_command import folder, job, refused, tokenizer  # noqa: F401
from tests.hf.test_command_options import save_llava
from tests.released.jobs import by_character

# ruff: noqa: F811
pytestmark = pytest.mark.usefixtures("quick")
USER, RESULT = {"role": "user", "content": "Snow?"}, {"role": "tool", "content": "Yes"}
CITY, IMAGE, TEXT = {"city": "Oslo"}, {"type": "image"}, {"type": "text", "text": "Snow?"}


def template(content="m.content + ''", arguments="x.function.arguments | tojson", when="'tool_calls' in m"):
    calls = f"{{% for x in m.tool_calls %}}{{{{ {arguments} }}}}{{% endfor %}}"
    each = f"{{{{ {content} }}}}{{% if {when} %}}[{calls}]{{% endif %}}"
    return f"{{{{ tools | tojson }}}}{{% for m in messages %}}{each};{{% endfor %}}"


def encoded(source, messages, **fields):
    """The text of the prompt that the command makes, with this template."""
    (tokenizer := by_character()).chat_template = source
    loaded = loading.LoadedModel(None, tokenizer, None, ChatFormat.of(tokenizer), [])
    ids = text.encode(loaded, Record(1, "", fields, messages), Path(), {})["input_ids"]
    return tokenizer.decode(ids)


def stock(source, messages, **arguments):
    return by_character().apply_chat_template(messages, chat_template=source, tokenize=False, **arguments)


def with_call(arguments, **fields):
    call = {"type": "function", "function": {"name": "weather", "arguments": arguments}}
    return [USER, {"role": "assistant", "tool_calls": [call], **fields}, RESULT]


@pytest.mark.parametrize("content", [{}, {"content": None}, {"content": ""}], ids=["absent", "null", "empty"])
@pytest.mark.parametrize("stored", [CITY, json.dumps(CITY)], ids=["an object", "a string"])
@pytest.mark.parametrize(
    "source, taken",
    [
        (template(), CITY),
        (template("m.content", "x.function.arguments | items | list"), CITY),
        (template(arguments="x.function.arguments + ''"), json.dumps(CITY)),
    ],
    ids=["as JSON", "by items", "only a string"],
)
def test_a_tool_call_reaches_the_template_in_its_form(source, taken, stored, content):
    assert encoded(source, with_call(stored, **content)) == stock(source, with_call(taken, content=""))


def test_a_template_that_renders_calls_only_beside_null():
    source = template("m.content or ''", when="not m.content is string")
    assert "Oslo" in encoded(source, with_call(CITY, content=None))


def test_other_gaps_and_strings():
    source, tools = template(), [{"name": "weather"}]
    assert encoded(source, with_call("")) == stock(source, with_call({}, content=""))
    assert encoded(source, [USER | {"tool_calls": []}, USER | {"tool_calls": None}]) == stock(
        source, [USER] * 2
    )
    assert encoded(source, [USER], tools=json.dumps(tools)) == stock(source, [USER], tools=tools)


@pytest.mark.parametrize(
    "content", ["m.content + ''", "m.content", "m.content | tojson", "m.content if m.content is string"]
)
def test_text_parts_are_joined_for_a_template_of_strings(content):
    parts = [{"type": "text", "text": "Sn"}, {"type": "text", "text": "ow?", "image": None}]
    assert encoded(template(content), [USER | {"content": parts}]) == stock(template(content), [USER])
    with pytest.raises(ValueError, match="has other parts"):
        encoded(template(content), [USER | {"content": [TEXT, {"type": "thinking", "thinking": "Hm"}]}])


def test_a_template_that_takes_parts_only_from_the_user():
    source = template("m.content | map(attribute='text') | join('/') if m.role == 'user' else m.content + ''")
    user = USER | {"content": [TEXT] * 2}
    found = encoded(source, [{"role": "system", "content": [TEXT] * 2}, user])
    assert found == stock(source, [{"role": "system", "content": "Snow?Snow?"}, user])


def test_a_template_of_parts_gets_them_without_nulls():
    source = "{% for x in messages[0].content %}{{ 'image' if 'image' in x else x.text }};{% endfor %}"
    assert encoded(source, [USER | {"content": [TEXT | {"image": None}] * 2}]) == "Snow?;Snow?;"
    assert encoded(source, [USER]) == "Snow?;"


@pytest.mark.parametrize(
    "record, cause",
    [
        ({"messages": with_call(CITY, content="Let me see")[:2]}, "last message has a tool call"),
        ({"messages": with_call(CITY, content=None)[:2]}, "last message has a tool call"),
        ({"messages": with_call('{"city": ')}, 'expected JSON in a tool call\'s "arguments"'),
        ({"messages": [USER | {"tool_calls": "weather"}]}, "a list of objects"),
        ({"messages": [USER | {"content": [IMAGE]}]}, 'no "path"'),
        ({"messages": [USER | {"content": [IMAGE]}], "images": ["a", "b"]}, "one for each image"),
        ({"messages": [USER | {"content": [IMAGE] * 2}], "image": "a"}, "one for each image"),
        ({"messages": [USER | {"content": [IMAGE | {"path": "b"}]}], "image": "a"}, "one for each image"),
        ({"messages": [USER, USER], "images": ["a"]}, "one for each image"),
        ({"prompt": "Snow?", "images": ["a"]}, "pass --chat"),
        ({"messages": [USER], "images": ["a"], "image": "b"}, "both"),
        ({"messages": [USER], "images": ["https://example.com/a.png"]}, "URL"),
        ({"messages": [USER], "images": [{"bytes": "AAAA", "path": None}]}, 'no "path"'),
        ({"messages": [USER], "images": ["in.jsonl"]}, "takes only text"),
    ],
    ids=range(14),
)
def test_an_ambiguous_chat_is_refused(job, capsys, record, cause):
    job.write([{"prompt": "a", "images": [], "image": None}, record])
    message = refused(job, capsys, "--max-new-tokens", "1").splitlines()[-1]
    assert "in.jsonl, line 2: " in message and cause in message


def test_images_that_are_listed_beside_the_messages(job, capsys):
    save_llava(job)
    for name, colour in (("a.png", "red"), ("b.png", "blue")):
        Image.new("RGB", (9, 9), colour).save(job.input.with_name(name))
    Image.new("RGB", (9, 9), "white").save(job.input.with_name("white.png"))
    Image.new("RGBA", (9, 9)).save(job.input.with_name("clear.png"))
    a, b, white = (IMAGE | {"path": f"{name}.png"} for name in ("a", "b", "white"))

    def chat(*parts, **fields):
        return {"messages": [USER | {"content": [*parts, TEXT]} if parts else USER], **fields}

    alike = [
        [chat(a, b), chat(IMAGE, IMAGE, images=["a.png", "b.png"]), chat(images=["a.png", "b.png"])],
        [chat(b, a), chat(b, IMAGE | {"text": None}, image="a.png"), chat(b, a, images=["b.png", "a.png"])],
        [chat(white), chat(image="clear.png"), chat(IMAGE, images=[{"bytes": None, "path": "white.png"}])],
    ]
    job.write(records := [record for group in alike for record in group])
    results = job.run(*(options := ["--max-new-tokens", "1", "--logprobs"]))
    found = np.array([x["logprobs"][0][0] for x in results]).reshape(3, 3)
    assert np.ptp(found, axis=1).max() < 1e-4 < np.diff(np.sort(found[:, 0])).min()
    assert [x["messages"] for x in results] == [x["messages"] for x in records]
    Image.new("RGBA", (9, 9), "black").save(job.input.with_name("clear.png"))
    assert "line 8 of" in refused(job, capsys, *options)


def test_a_listed_image_whose_placeholder_is_also_in_the_text(job, capsys):
    save_llava(job)
    Image.new("RGB", (9, 9)).save(job.input.with_name("a.png"))
    job.write([{"messages": [USER | {"content": "<image>Snow?"}], "image": "a.png"}])
    message = refused(job, capsys, "--max-new-tokens", "1").splitlines()[-1]
    assert "in.jsonl, line 1: " in message and "<image>" in message


def test_an_image_that_goes_missing_in_mid_job_costs_no_other_record(job, capsys, monkeypatch):
    save_llava(job)
    Image.new("RGB", (9, 9)).save(path := job.input.with_name("a.png"))
    job.write([{"messages": [USER], "image": "a.png"}, {"messages": [USER]}])
    load = images.load
    monkeypatch.setattr(images, "load", lambda x: (load(x), path.unlink())[0])
    with pytest.raises(SystemExit, match="1"):
        job.run("--max-new-tokens", "1")
    assert "line 1: it cannot be made a prompt" in capsys.readouterr().err.splitlines()[-1]
    assert [x["line"] for x in job.results()] == [2]


def row(mode, *pixels):
    (image := Image.new(mode, (len(pixels), 1))).putdata(pixels)
    if mode == "P":
        image.putpalette([0, 0, 0] * 3)
    return image


WIDE = np.array([[65535, 127 * 257, 0]], np.uint16)


@pytest.mark.parametrize(
    "image, name, options",
    [
        (row("RGBA", (0, 0, 0, 0), (0, 0, 0, 128), (0, 0, 0, 255)), "a.png", {}),
        (row("RGBA", (0, 0, 0, 0), (0, 0, 0, 128), (0, 0, 0, 255)), "a.webp", {"lossless": True}),
        (row("LA", (0, 0), (0, 128), (0, 255)), "a.png", {}),
        (row("P", 0, 1, 2), "a.png", {"transparency": bytes([0, 128, 255])}),
        (row("L", 9, 127, 0), "a.png", {"transparency": 9}),
        (row("L", 9, 127, 0), "a.gif", {"transparency": 9, "optimize": False}),
        (row("RGB", (1, 2, 3), (127,) * 3, (0,) * 3), "a.png", {"transparency": (1, 2, 3)}),
        (Image.fromarray(WIDE), "a.png", {}),
        (Image.fromarray(WIDE), "a.pgm", {}),
        (Image.fromarray(WIDE.astype(">u2")), "a.tiff", {}),
        (Image.fromarray(np.uint16([[5, 127 * 257, 0]])), "a.png", {"transparency": 5}),
        (
            Image.fromarray(WIDE[:, ::-1].copy()),
            "a.png",
            {"exif": b"II*\0\x08\0\0\0\1\0\x12\1\3\0\1\0\0\0\3\0\0\0\0\0\0\0"},
        ),
    ],
    ids=range(12),
)
def test_an_image_is_read_as_a_viewer_shows_it(tmp_path, image, name, options):
    """White, gray and black, each time. The last one is stored upside down."""
    image.save(tmp_path / name, **options)
    assert np.asarray(images.load(tmp_path / name)).tolist() == [[[255] * 3, [127] * 3, [0] * 3]]


@pytest.mark.parametrize(
    "bits, colour_type, samples, key",
    [
        *((n, 0, bytes([x << 8 - n]), bytes([0, x])) for n in (2, 4) for x in range(1, 2**n - 1)),
        (16, 2, b"\x10\0" * 3 + bytes(6), b"\x10\0" * 3),
    ],
)
def test_a_transparent_colour_at_a_depth_that_pillow_cannot_write(tmp_path, bits, colour_type, samples, key):
    header = struct.pack(">II5B", 2, 1, bits, colour_type, 0, 0, 0)
    chunks = b"IHDR" + header, b"tRNS" + key, b"IDAT" + zlib.compress(b"\0" + samples), b"IEND"
    framed = (struct.pack(">I", len(x) - 4) + x + struct.pack(">I", zlib.crc32(x)) for x in chunks)
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    assert np.asarray(images.load(tmp_path / "a.png")).tolist() == [[[255] * 3, [0] * 3]]


def test_an_image_of_floats_is_refused(tmp_path):
    row("F", 0.0, 1.0).save(tmp_path / "a.tiff")
    with pytest.raises(ValueError, match="no fixed range"):
        images.load(tmp_path / "a.tiff")


def test_too_many_pixels_are_refused_from_the_header(job, capsys):
    job.model = "no model is loaded"
    for name, size in (("large.pbm", b"12000 9000"), ("huge.pbm", b"14000 14000")):
        job.input.with_name(name).write_bytes(b"P4 %s " % size)
    job.write({"messages": [USER], "image": name} for name in ("large.pbm", "huge.pbm"))
    with warnings.catch_warnings(action="error"):
        message = refused(job, capsys).splitlines()[-1]
    assert "in.jsonl, line 2: " in message and "limit of 178956970 pixels" in message
