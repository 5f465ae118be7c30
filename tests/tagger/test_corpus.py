import bz2
import gzip
import lzma

import pytest

from gpukit.tagger import corpus
from gpukit.tagger.corpus import Example


def row(number, word, *roles):
    return "\t".join([str(number), word, word.lower(), *"_______", *roles])


LINES = [
    "# text = Ducks like swimming",
    row(1, "Ducks", "_", "ARG0", "ARG0"),
    row(2, "like", "like.01", "V", "_"),
    row("2.1", "unspoken", "", ""),
    row(3, "swimming", "swim.01", "ARG1", "V"),
    "",
    row("1-2", "Café's"),
    row(1, "Café", "", ""),
    row(2, "'s", "", ""),
]
TEXT, WORDS = "\n".join(LINES), ["Ducks", "like", "swimming"]
EXPECTED = [
    Example(WORDS, 1, "like", ["ARG0", "V", "ARG1"]),
    Example(WORDS, 2, "swimming", ["ARG0", "_", "V"]),
]


@pytest.mark.parametrize(
    ("suffix", "save"),
    [
        ("", str.encode),
        ("", lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")),
        (".gz", lambda text: gzip.compress(text.encode())),
        (".xz", lambda text: lzma.compress(text.encode())),
        (".bz2", lambda text: bz2.compress(text.encode())),
    ],
)
def test_a_folder_reads_the_same_however_it_was_saved(tmp_path, suffix, save):
    (tmp_path / f"my-dev.conllu{suffix}").write_bytes(save(TEXT))
    assert corpus.load(str(tmp_path)) == (EXPECTED, f"the files in {tmp_path.name}")


@pytest.mark.parametrize(
    ("number", "line"),
    [
        (3, row(2, "like", "like.01", "V")),
        (3, row("two", "like", "like.01", "V", "_")),
        (3, row(7, "like", "like.01", "V", "_")),
        (2, "1\tDucks"),
        (2, "no tabs at all"),
        (5, row(3, "caf\udce9", "swim.01", "ARG1", "V")),
    ],
)
def test_a_malformed_file_gets_its_name_and_line(tmp_path, number, line):
    lines = [*LINES[: number - 1], line, *LINES[number:]]
    (tmp_path / "dev.conllu").write_bytes("\n".join(lines).encode(errors="surrogateescape"))
    with pytest.raises(ValueError, match=rf"dev\.conllu, line {number}: "):
        corpus.load(str(tmp_path))


def test_a_truncated_archive_and_an_empty_folder(tmp_path):
    with pytest.raises(ValueError, match="has no"):
        corpus.load(str(tmp_path))
    (tmp_path / "dev.conllu.xz").write_bytes(lzma.compress(TEXT.encode())[:-30])
    with pytest.raises(ValueError, match=r"dev\.conllu\.xz, line"):
        corpus.load(str(tmp_path))


def test_offline_the_sentences_are_generated_and_say_so(monkeypatch):
    def offline(*_):
        raise ConnectionError

    monkeypatch.setattr(corpus.pooch, "retrieve", offline)
    found = corpus.load()
    assert "generated" in found.description
    assert 19 < sum(len(example.words) for example in found.train) / len(found.train) < 23
