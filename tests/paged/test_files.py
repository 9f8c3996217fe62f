"""Files of prefixes, on a `kvops.PagedCache`."""

import errno
import io
import json
import os
import random
import tarfile

import pytest
import torch

import kvops
from kvops.paged.files import archive, loading, saving
from kvops.paged.pool import Pool
from tests.helpers import DEVICE, FP8, INT4, INT8, assert_same_bits, fragmented_gpu, mostly_slow, name_of
from tests.paged.model import PAGE, FourBitModel, Model, check_integrity
from tests.paged.test_host import PAGE_BYTES, document, limited, read

pytestmark = pytest.mark.usefixtures("late_copies")
LAYERS = [(None, 4, 2, 16, 8), (40, 2, 1, 24, 24), (None, 3, 3, 5, 8)]


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "CHUNK_BYTES", 3 * PAGE_BYTES)
    return tmp_path / "prefixes.kv"


@pytest.fixture
def saved(path):
    """A cache that has saved three documents of four pages: the first, used last, and two on the host."""
    model = limited(5, 12)
    for i in (1, 2, 3, 1):
        read(model, document(i))
    model.cache.save(path)
    return model


def like(model, **options):
    """A new cache, with a model of the same keys and values."""
    other = type(model)(model.layers, model.dtype, device=DEVICE, **options)
    other.vectors = model.vectors
    return other


def found(model, numbers=(1, 2, 3)):
    lengths = []
    for number in numbers:
        lengths.append((sequence := model.sequence(document(number))).length // PAGE)
        model.check()
        model.free(sequence)
    return lengths


@pytest.mark.parametrize("dtype", mostly_slow([None, INT4, torch.float16, FP8, INT8], 2), ids=name_of)
@pytest.mark.parametrize(
    "options", mostly_slow([{"host_bytes": 2**20, "max_bytes": 120_000}, {}]), ids=["both", "device"]
)
def test_a_new_cache_takes_a_files_shapes_and_prefixes(both_backends, path, dtype, options):
    model = (FourBitModel if dtype == INT4 else Model)(LAYERS, dtype)
    texts = [document(1, 6), document(1, 3)[:-1] + document(2, 2), document(3, 5)]
    for text in texts:
        read(model, text)
    model.cache.save(path)
    (other := like(model, **options)).cache.load(path)
    for text in texts:
        ours, theirs = other.sequence(text), model.cache.sequence(text)
        assert ours.length == theirs.length == len(text) - 1
        for layer in range(3):
            for each in zip(ours.read(layer), theirs.read(layer), strict=True):
                assert_same_bits(*each)
        other.step({ours: [0]})
        other.check()
        other.free(ours)


@pytest.mark.parametrize("pages, expected", [((5, 0), [4, 0, 1]), ((5, 6), [4, 3, 4]), ((99, 0), [4, 4, 4])])
def test_the_most_recently_used_are_loaded_as_far_as_they_fit(saved, path, pages, expected):
    (other := limited(*pages)).vectors = saved.vectors
    other.cache.load(path)
    cached = other.cache._state.prefixes.cached_length
    assert [cached(kvops.paged.sequence.token_ids(document(i))) // PAGE for i in (1, 2, 3)] == expected
    assert found(other, [1]) == [4] and other.cache.nbytes <= pages[0] * PAGE_BYTES


def test_a_load_counts_only_on_the_idle_memory_that_torch_gives_back(saved, path, monkeypatch):
    gpu = fragmented_gpu(
        monkeypatch, loading, free=PAGE_BYTES, idle=99 * PAGE_BYTES, returnable=6 * PAGE_BYTES
    )
    other, grow = like(saved), Pool.grow

    def grow_if_it_fits(pool, capacity):
        if capacity > 7:
            raise torch.OutOfMemoryError
        grow(pool, capacity)

    monkeypatch.setattr(Pool, "grow", grow_if_it_fits)
    other.cache.load(path)
    assert found(other, [1]) == [4] and gpu.emptied == 1


def test_loading_adds_to_what_is_there_and_may_be_repeated(saved, path):
    other = like(saved)
    read(other, document(1, 2)), read(other, document(4))
    live = other.filled(document(5))
    other.cache.load(path)
    nbytes = other.cache.nbytes
    other.cache.load(str(path))
    assert found(other, range(1, 5)) == [4] * 4 and other.cache.nbytes == nbytes and live.length


def test_a_full_cache_gives_up_older_prefixes_for_a_files(saved, path):
    other = like(saved, max_bytes=9 * PAGE_BYTES)
    read(other, document(4)), read(other, document(5))
    other.cache.load(path)
    assert found(other, (1, 3, 4)) == [4, 4, 0]


def test_a_cache_with_nothing_saves_a_file_that_adds_nothing(saved, path):
    for empty in (kvops.PagedCache(7), saved.cache):
        empty.forget()
        empty.save(path)
        (other := like(saved)).cache.load(path)
        assert found(other) == [0, 0, 0]


def test_every_damaged_byte_and_every_cut_is_refused_and_changes_nothing(saved, path):
    whole, other, rng = path.read_bytes(), like(saved, max_bytes=5 * PAGE_BYTES), random.Random(0)
    read(other, document(4))
    with tarfile.open(path) as file:
        edges = [
            x + step
            for each in file
            for x in (each.offset, each.offset_data + each.size)
            for step in (0, 150)
        ]
    for place in [*edges, *rng.sample(range(len(whole)), 20), len(whole) - 1]:
        for damaged in (
            whole[:place],
            whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :],
            whole + b"x",
        ):
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match="damaged"):
                other.cache.load(path)
    assert found(other, (1, 4)) == [0, 4]


def rewritten(path, change):
    """Change the manifest, and give the file right checksums again."""
    with archive.opened(path) as file:
        chunks = [bytes(file.read(i, memoryview(bytearray(size)))) for i, size in enumerate(file.sizes)]
    change(file.manifest)
    archive.write(path, file.manifest, chunks)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.pop("chunks"),
        lambda x: x["chunks"].pop(),
        lambda x: x["chunks"][0][1].__setitem__(0, 5),
        lambda x: x["chunks"][0][1].__setitem__(1, [1] * 33),
        lambda x: x["chunks"][0][1].__setitem__(2, []),
        lambda x: x["chunks"][0][1].__setitem__(2, [0, 1]),
        lambda x: x["chunks"][0].__setitem__(1, x["chunks"][0][0]),
        lambda x: x["layers"][0]["keys"].update(read="load"),
    ],
)
def test_a_manifest_that_describes_no_trie_is_refused(saved, path, change):
    rewritten(path, change)
    with pytest.raises(ValueError, match="damaged"):
        (other := like(saved)).cache.load(path)
    assert other.cache.nbytes == 0


def test_other_files_are_named(saved, path, monkeypatch):
    monkeypatch.setattr(archive, "FORMAT", 0)
    with pytest.raises(ValueError, match=r"has format 1, and this kvops reads format 0"):
        saved.cache.load(path)
    torch.save(kvops.KVCache(), pickled := io.BytesIO())
    for contents in (b"", b"text", pickled.getvalue(), bytes(10240)):
        path.write_bytes(contents)
        with pytest.raises(ValueError, match="is not a file of prefixes"):
            saved.cache.load(path)
    with pytest.raises(FileNotFoundError):
        saved.cache.load(path.with_name("absent"))
    with pytest.raises(ValueError, match="is not a file"):
        saved.cache.save(path.parent)


@pytest.mark.parametrize(
    "layers, dtype, used, message",
    [
        ([(None, 4, 2, 16, 16)] * 2, None, False, "with 1 layers, and this has 2"),
        ([(64, 4, 2, 16, 16)], None, False, "layer 0 has window None, and this one's 64"),
        ([(None, 4, 2, 16, 16)], INT8, False, "layer 0 has keys.stored float32, and this one's int8$"),
        ([(None, 4, 2, 16, 16)], INT4, False, "layer 0 has keys.stored float32, and this one's int4$"),
        ([(None, 4, 4, 8, 8)], None, True, "layer 0 has keys.heads 2, and this one's 4$"),
    ],
)
def test_another_shape_or_type_is_refused(saved, path, layers, dtype, used, message):
    other = Model(layers, dtype)
    if used:
        other.filled([1])
    nbytes = other.cache.nbytes
    with pytest.raises(ValueError, match=message):
        other.cache.load(path)
    assert other.cache.nbytes == nbytes and other.filled(document(1)).length


def test_a_full_disk_leaves_the_old_file(saved, path, monkeypatch):
    def filling(file, name, *rest, add=archive._add):
        if name == "pages-2":
            assert path.read_bytes() == before  # as a kill here would find it
            raise OSError(errno.ENOSPC, "No space left on device")
        add(file, name, *rest)

    before = path.read_bytes()
    read(saved, document(4))
    monkeypatch.setattr(archive, "_add", filling)
    with pytest.raises(OSError, match="No space"):
        saved.cache.save(path)
    assert path.read_bytes() == before and [*path.parent.iterdir()] == [path]
    check_integrity(saved.cache)


def test_saving_over_a_link_keeps_the_link_and_the_files_mode(saved, path):
    path.chmod(0o600)
    (link := path.with_name("link")).symlink_to(path)
    saved.cache.forget()
    saved.cache.save(link)
    with tarfile.open(path) as file:
        assert json.load(file.extractfile(file.next()))["chunks"] == []
    assert link.is_symlink() and os.stat(path).st_mode & 0o777 == 0o600


@pytest.mark.parametrize("method", ["save", "load"])
def test_neither_runs_in_a_step(saved, path, method):
    with pytest.raises(RuntimeError, match=f"cannot {method} during a step"), saved.cache.step([]):
        getattr(saved.cache, method)(path)
