from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autosched.errors import InputError
from autosched.workloads import kernel_list
from autosched.workloads.kernel_list import read_kernel_list
from autosched.workloads.lines import parse_line
from tests.support import POINTWISE, RESNET50, ROOT, SMALL, convolutions

CLEAN = f"{SMALL.line}\n{POINTWISE.line}\n{SMALL.line}\n"
CORPUS = ROOT.parent / "shared/corpus/rammer/op_configs"


def read(content):
    path = Path("list.txt")
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(kernel.workload, kernel.count) for kernel in read_kernel_list(path)]


def test_resnet50_has_53_layers_of_23_kinds():
    kernels = read_kernel_list(RESNET50)
    assert (len(kernels), sum(kernel.count for kernel in kernels)) == (23, 53)
    assert sum(k.count * k.workload.flops for k in kernels) == 2 * 4_087_136_256


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip(),
        CLEAN.upper(),
        CLEAN.replace("|", " |\t").replace("+", " + ").replace("\n", "\xa0\n  "),
        "# layers\n\n" + CLEAN.replace("\n", "  # note | i+1\n\n"),
        CLEAN.replace("\n", "\n\ufeff"),
        ("# café\n" + CLEAN).encode("cp1252"),
        *(CLEAN.encode(e) for e in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")),
    ],
    ids=lambda _: "",
)
def test_untidy_lists_read_as_the_clean_one(content, caplog):
    assert read(content) == [(SMALL, 2), (POINTWISE, 1)]
    assert not caplog.text


def test_title_is_skipped_with_a_warning(caplog):
    assert read("ResNet | batch 1\n\n" + CLEAN) == read(CLEAN)
    assert "line 1: skipped the title 'ResNet | batch 1'" in caplog.text


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("o+1_24_14_14", "o+1_24_13_14", "which give o\\+1_24_14_14"),
        ("i+1_16", "i+0_16", "zero size"),
        ("ws+1_1", "ws+0_1", "zero size"),
        ("i+1_16", "i+1_1 6", "whole numbers"),
        ("p+1_1", "p+-1_1", "whole numbers"),
        ("w+24_16", "w+24_8", "16 channels but the weights take 8"),
        ("wd+1_1", "wd+9_9", "larger than the padded"),
        ("|p+1_1", "", "'p' is missing"),
        ("|p+1_1", "|p+1_1|p+1_1", "twice"),
        ("|p+1_1", "|p+1_1|q+1", "unknown field 'q'"),
        ("|p+1_1", "|p+1_1|e+relu_bias", "in this order"),
        ("|p+1_1", "|p+1_1|e+clip_nan_1", "in this order"),
        ("float", "half", "unknown operator"),
        ("cudnn_convolution", "convolution", "unknown operator"),
        ("|", ",", "unknown operator"),
    ],
)
@pytest.mark.parametrize("before", ["", CLEAN], ids=["first", "later"])
def test_bad_line_is_refused_with_file_line_and_cause(old, new, cause, before):
    number = before.count("\n") + 1
    with pytest.raises(InputError, match=f"list.txt, line {number}: .*{cause}"):
        read(before + SMALL.line.replace(old, new) + "\n" + CLEAN)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no kernels"),
        ("Just a title\n", "line 1: .* no kernels"),
        (CLEAN + "A title in the middle\n", "line 4: unknown operator"),
        (b"\x7fELF\0\0\0" + bytes(range(256)), "binary data"),
        ("x" * 20_000, "line 1: over 10,000 characters"),
    ],
    ids=lambda _: "",
)
def test_other_files_are_refused(content, cause):
    with pytest.raises(InputError, match=cause):
        read(content)


def test_size_limit(monkeypatch):
    assert read(f"{SMALL.line}\n" * 100_000) == [(SMALL, 100_000)]
    monkeypatch.setattr(kernel_list, "MAX_BYTES", 2**20)
    with pytest.raises(InputError, match="limit of 1 MiB"):
        read_kernel_list(Path("list.txt"))


@given(convolutions())
def test_a_line_names_exactly_its_workload(conv):
    assert parse_line(conv.line) == conv


def test_both_spellings_of_padding_give_one_key():
    assert parse_line(SMALL.line.replace("p+1_1", "p+1_1_1_1")).line == SMALL.line


@given(convolutions(), st.integers(0, 120), st.integers(0, 3), st.text(max_size=3))
def test_a_damaged_line_is_refused_or_still_consistent(conv, at, removed, inserted):
    with suppress(InputError):
        workload = parse_line(conv.line[:at] + inserted + conv.line[at + removed :])
        assert parse_line(workload.line) == workload


@pytest.mark.skipif(not CORPUS.is_dir(), reason="needs NNFusion's lists in ../shared/corpus")
def test_published_lists_keep_their_spelling():
    paths = list(CORPUS.glob("*.txt"))
    assert paths
    for path in paths:
        assert {k.workload.line for k in read_kernel_list(path)} == set(path.read_text().split())
