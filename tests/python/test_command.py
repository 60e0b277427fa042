"""The subcommands that plan, time and manage."""

import json
import re
import shutil
import subprocess
from collections import Counter
from xml.etree import ElementTree

import fusemm
import numpy as np
import pytest
from command import Command
from harness import needs_gpu

SVG = "{http://www.w3.org/2000/svg}"
QUICKLY = ["--seconds", "0", "--device", "cpu"]


@pytest.fixture
def command(tmp_path):
    return Command(tmp_path)


def test_help_version_and_misuse(command):
    assert command("--version").strip() == fusemm.__version__
    assert all(
        name in command("--help") for name in ["run", "explain", "bench", "tune", "tile", "cache", "info"]
    )
    assert [command.start(*words).returncode for words in ([], ["fly"], ["run"], ["cache"])] == [2] * 4
    with open("/dev/full", "w") as full:
        assert "No space left" in command.start("configs", stdout=full).stderr


def test_info_says_what_to_fix(command):
    assert re.search(r"^cpu +portable ", command("info", FUSEMM_SIMD="portable"), re.MULTILINE)
    (command.folder / "file").touch()
    report = command("info", FUSEMM_NVRTC="absent.so", FUSEMM_CACHE_DIR="file/cache")
    assert "pip install nvidia-cuda-nvrtc" in report and "set FUSEMM_CACHE_DIR" in report


def test_explain_needs_no_gpu(command):
    words = ["relu(A @ B)", "A=4096x4096:bf16", "B=4096x4096:bf16:t", "--platform", "h100"]
    report = command("explain", *words)
    assert "chosen: mainloop=wgmma" in report and "passed over" in report and "__global__" not in report
    assert "137.4 GFLOP on 100.7 MB" in report and "compute is the limit" in report
    assert "__global__" in command("explain", *words, "--source")
    assert "memory is the limit" in command("explain", words[0], "A=1x4096:bf16", *words[2:])
    assert "mainloop=simd" in command("explain", "A @ A", "A=64x64:f32", "--device", "cpu")
    assert "SIZES:TYPE" in command.refusal("explain", "A @ A", "A=64x64")
    assert "'-1' in" in command.refusal("explain", "A @ A", "A=64x-1:f32")


def test_explain_shows_a_backward_pass(command):
    words = ["gelu(X @ W)", "X=512x256:bf16", "W=256x1024:bf16", "--platform", "h100"]
    forward, backward = command("explain", "--backward", "X,W", *words).split("The backward pass")
    assert "saves result 1 (bf16 [512, 1024])" in forward
    assert "product 512 x 256 x 1024" in backward and "product 256 x 1024 x 512" in backward
    assert "product 512 x 256 x 1024" not in command("explain", *words, "--backward", "W")
    assert "unknown argument 'V'" in command.refusal("explain", *words, "--backward", "V")


def test_batch_invariance_is_a_flag(command):
    words = ["explain", "X @ W.mT", "X=1x4096:f32", "W=64x4096:f32", "--device", "cpu"]
    assert "dot micro-kernel" in command(*words)
    assert "outer micro-kernel" in command(*words, "--batch-invariant")


@pytest.mark.parametrize("config", ["cluster=2x1", "split_k=2", "stream_k=yes", "swap_operands=yes"])
def test_the_picture_covers_each_tile_once(command, config):
    words = ["A @ B + 1", "A=1100x2048:f16", "B=2048x2560:f16", "--platform", "h100"]
    command("explain", *words, "--config", f"tile=128x128x64,{config}", "--svg", "plan.svg")
    picture = ElementTree.parse(command.folder / "plan.svg")
    assert {"A", "B", "matmul", "add", "result 0"} <= {label.text for label in picture.iter(SVG + "text")}
    shares = Counter()
    for title in picture.iter(SVG + "title"):
        row, column, _, parts, _ = map(int, re.findall(r"\d+", title.text))
        shares[row, column] += 1 / parts
    assert shares == pytest.approx({(row, column): 1 for row in range(9) for column in range(20)})


def test_a_tiling_goes_from_tile_to_explain(command):
    sizes, platform = ["300", "2000", "64"], ["--platform", "ascend910b3"]
    command(
        "tile", *sizes, *platform, "--cores", "6", "--base", "64x128x32", "--trans-b", "--json", "tiling.json"
    )
    wanted = fusemm.tiling(300, 2000, 64, "ascend910b3", cores=6, base_shape=(64, 128, 32), trans_b=True)
    assert json.loads((command.folder / "tiling.json").read_text()) == json.loads(wanted.to_json())
    words = ["A @ B", "A=300x64:f16", "B=64x2000:f16:t", *platform, "--config", "@tiling.json", "--svg", "-"]
    titles = ElementTree.fromstring(command("explain", *words)).iter(SVG + "title")
    assert [int(title.text.split()[-1]) for title in titles] == list(range(wanted.used_cores))
    assert "L0A" in command.refusal("tile", *sizes, "--l0a-bytes", "16")


def test_a_name_stays_text_in_the_picture(command):
    picture = command("explain", "`<a&'b>` + 1", "<a&'b>=4:f32", "--svg", "-", "--device", "cpu")
    assert "<a&'b>" in {label.text for label in ElementTree.fromstring(picture).iter(SVG + "text")}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_bench_and_tune(command, device):
    words = ["s * (A @ B)", "A=128x64", "B=64x256:t", "s=0.5", "--seconds", "0", "--device", device]
    (result,) = json.loads(command("bench", *words, "--json", "-"))["results"]
    assert result["tuning"] is None and result["launches"] >= 1
    assert result["tflops"] == pytest.approx(2 * 128 * 64 * 256 / result["microseconds"] / 1e6, abs=2e-3)
    assert "tuned at level 1" in command("tune", *words, "--json", "tuned.json")
    (tuned,) = json.loads((command.folder / "tuned.json").read_text())["results"]
    (stored,) = tuned["tuning"]["configs"]
    assert set(stored.split()) <= set(tuned["config"].split()) and tuned["tuning"]["skipped"] == []
    assert tuned["config"] in command("bench", *words)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_indices_and_groups_in_every_command(command, device):
    program = "update(C, index_add(C, 0, token // 2, grouped_mm(X[token], W, ends)))"
    words = [program, "C=3x32:f16:t", "X=5x16:f16", "W=4x16x32:f16", "token=40:int64", "ends=4:int32"]
    assert "rows in 4 groups" in command("explain", *words, "--platform", "h100", "--svg", "plan.svg")
    assert "tuned at level 1" in command("tune", *words, "--seconds", "0", "--device", device)


def test_an_updated_input_is_saved_whatever_its_order(command):
    cache = np.asfortranarray(np.arange(6.0).reshape(2, 3))
    np.save(command.folder / "c.npy", cache)
    command("run", "update(C, C + 1)", "C=c.npy", "-o", "d.npy")
    assert np.load(command.folder / "d.npy").tolist() == (cache + 1).tolist()
    assert np.load(command.folder / "c.npy").tolist() == cache.tolist()


SHEETS = [
    b"M,N,K,dtype\n2,1024,8,f32\n3,4,5\n",
    b'\xef\xbb\xbfid,m,n,k,DType,\r\n"up, ""a""\r\nb",2,"1,024",8.00,f32,\r\n,,,,,\r\n\r\nx, 3 , 4 , 5 ,,',
    b"sep=;\rK;M;N;dtype\r8,0;2;1.024;f32\r5;3;4\r",
    "M;N;K;dtype\n2;1\u202f024;8;f32\n3;4;5;f16\n".encode(),
    "M\tN\tK\tdtype\r\n2\t1024\t8\tf32\r\n3\t4\t5\t\r\n".encode("utf-16"),
    "\ufeffM;N;K;dtype;größe\n2;1\u202f024;8;f32\n3;4;5;f16\n".encode("utf-16-be"),
    "M,N,K,dtype,größe\n2,1024,8,f32\n3,4,5\n".encode("cp1252"),
]


@pytest.mark.parametrize("sheet", SHEETS, ids=range(len(SHEETS)))
def test_shapes_as_spreadsheets_save_them(command, sheet):
    (command.folder / "shapes.csv").write_bytes(sheet)
    results = json.loads(command("bench", "--shapes", "shapes.csv", "--json", "-", *QUICKLY))["results"]
    assert [result["arguments"] for result in results] == [
        ["A=2x8:f32", "B=8x1024:f32"],
        ["A=3x5:f16", "B=5x4:f16"],
    ]


def test_columns_stand_for_sizes_types_and_numbers(command):
    (command.folder / "shapes.csv").write_text("tokens;scale;kind\n6;0,25;bf16\n")
    words = ["s * (X @ W)", "X=tokensx8:kind", "W=8xtokens:kind:t", "s=scale", "--shapes", "shapes.csv"]
    assert "X=6x8:bf16 W=8x6:bf16:t s=0.25:" in command("bench", *words, *QUICKLY)


@pytest.mark.parametrize(
    "sheet, cause",
    [
        ("M,N,K\n", "a row for each problem"),
        ("M,N,K\n1,2,3\n1,2,3.5\n", "line 3: argument 'A': '3.5'"),
        ("M,N,K\n1,2,3\n1,,3\n", "line 3: column 'N' is empty"),
        ("M,N,K\n1,2,4,096\n", "line 2 has 4 cells"),
        ("My shapes\nM,N,K\n1,2,3\n", "line 1, which must name the columns, has 1"),
        ("M\tN\tK\n32.000\t2\t3\n", "line 2: argument 'A': '32.000'"),
        ("M;N;K\n32,000;2;3\n", "line 2: argument 'A': '32.000'"),
        ('M,N,K\n1,"2,3\n', "line 2: a quote"),
        ("M,N\n1,2\n", "'K' in"),
        ("M,N,K,m\n1,2,3,4\n", "two columns"),
        ("M,N,K\n1,2,3\n".encode("utf-16-le"), "byte order mark"),
        ("M,N,K\n1,2,3\n".encode("utf-16")[:-1], "UTF-16 is damaged at byte 24"),
    ],
)
def test_a_bad_sheet_is_refused_before_anything_runs(command, sheet, cause):
    (command.folder / "shapes.csv").write_bytes(sheet if isinstance(sheet, bytes) else sheet.encode())
    message = command.refusal("tune", "--shapes", "shapes.csv", *QUICKLY)
    assert "shapes.csv" in message and cause in message


def tune(command, size, *more):
    return command("tune", "A @ A", f"A={size}x{size}:f32", *QUICKLY, *more)


def test_records_travel_and_merge(tmp_path):
    first, second, server = (Command(tmp_path, cache) for cache in ("first", "second", "server"))
    tune(first, 16, "--level", "2")
    tune(second, 16)
    tune(second, 32)
    first("cache", "export", "first.json")
    (tmp_path / "second.json").write_text(second("cache", "export"))

    assert server("cache", "import", "first.json") == "imported 1 of 1 records\n"
    assert server("cache", "import", "second.json") == "imported 1 of 2 records\n"
    merged = json.loads(server("cache", "export"))
    assert merged["version"] == 1 and [record["level"] for record in merged["records"]] == [2, 1]
    assert "tuned at level 2" in server("explain", "B @ B", "B=16x16:f32", "--device", "cpu")
    assert "tuning records: 2" in server("cache", "list")

    (tmp_path / "server/tuning/notes.txt").write_text("mine")
    server("cache", "clear", "--binaries")
    assert "tuning records: 2" in server("cache", "list")
    server("cache", "clear")
    assert [path.name for path in (tmp_path / "server/tuning").iterdir()] == ["notes.txt"]


def test_a_bad_import_changes_nothing(command):
    tune(command, 16)
    good = json.loads(command("cache", "export"))
    (record,) = good["records"]
    (command.folder / "good.json").write_text(json.dumps(good | {"records": [record | {"problem": "new"}]}))
    spoiled = {
        "parse error": json.dumps(good)[:-9],
        "version is 2": json.dumps(good | {"version": 2}),
        "'format' not found": "{}",
        "record 2, level is 4": json.dumps(good | {"records": [record, record | {"level": 4}]}),
        "unknown config field": json.dumps(good | {"records": [record | {"configs": ["speed=11"]}]}),
        "at least 1": json.dumps(good | {"records": [record | {"configs": ["split_k=0"]}]}),
    }
    for cause, contents in spoiled.items():
        (command.folder / "bad.json").write_text(contents)
        message = command.refusal("cache", "import", "good.json", "bad.json")
        assert "'bad.json'" in message and cause in message


def test_a_record_that_does_not_fit_is_passed_over_and_kept(command):
    tune(command, 16)
    exported = json.loads(command("cache", "export"))
    exported["records"][0]["configs"] = ["split_k=16"]
    (command.folder / "edited.json").write_text(json.dumps(exported))
    command("cache", "import", "edited.json")
    assert "tuned" not in command("explain", "A @ A", "A=12x12:f32", "--device", "cpu")
    assert "tuned" in tune(command, 12)
    assert "tuned" in command("explain", "A @ A", "A=12x12:f32", "--device", "cpu")
    assert "chosen: mainloop=simd tile=16x16x1" in command(
        "explain", "A @ A", "A=16x16:f32", "--device", "cpu"
    )


def test_tuning_with_no_cache_is_refused(command):
    (command.folder / "cache").touch()
    assert "set FUSEMM_CACHE_DIR" in command.refusal("tune", "A @ A", "A=8x8", *QUICKLY)


def test_configs_lists_the_catalogue(command):
    rows = [line.split() for line in command("configs", "--dtype", "f16", "--level", "1").splitlines()[1:]]
    wanted = [("x".join(map(str, config.tile)), str(config.stages)) for config in fusemm.configs("f16", 1)]
    assert [(row[2], row[5]) for row in rows] == wanted
    assert "known types" in command.refusal("configs", "--dtype", "int8")
    assert "not a name" in command.refusal("configs", "--header", "a.hpp", "--namespace", "a {} int b; //")


# The clock is the test's own, so that the winner does not depend on the machine.
USER_CODE = """
#include <cstdio>
#include <ctime>
#include "configs.hpp"

long now = 0;
extern "C" int clock_gettime(clockid_t, timespec* time) noexcept { *time = {now, 0}; return 0; }

template <int M, int N, int K> struct Volume { static constexpr int kValue = M * N * K; };
using namespace my::tiles;
static_assert(f16::kCount == 46 && f32::kCount == 26);
static_assert(f16::Config<0>::Tile::kM == 256 && f16::Config<0>::Warp::kN == 64);
static_assert(f16::Config<0>::kStages == 2 && f16::Config<0>::kSwizzle == 1);
static_assert(f16::Config<23>::kSwizzle == 4);
static_assert(f16::Config<0, Volume>::Instruction::kValue == 16 * 8 * 16);
static_assert(f32::Config<25>::Instruction::kK == 8);

int launches = 0;
template <int Id> bool kernel(int fastest) {
  ++launches;
  if (Id == 1) throw std::runtime_error("too much shared memory");
  if (Id == 2) return false;
  now += f32::Config<Id>::kId == fastest ? 1 : 2;
  return true;
}

int main() {
  Tuner<f32::kCount> tuner;
  for (const int size : {7, 25, 7}) {
    launches = 0;
    const int id = tuner.run({size}, [&](auto id) { return kernel<id>(size); }, [] {});
    std::printf("%d:%s ", id, launches == 1 ? "known" : "tuned");
  }
  std::printf("%d", Tuner<3>().run({}, [](auto id) { now += 5 - id; }, [] {}));
}
"""


@pytest.mark.skipif(not shutil.which("g++"), reason="no C++ compiler")
def test_the_header_compiles_and_its_tuner_finds_the_fastest(command):
    words = ["--dtype", "f16,f32", "--level", "1", "--swizzle", "1,4", "--namespace", "my::tiles"]
    command("configs", *words, "--header", "configs.hpp")
    (command.folder / "user.cpp").write_text(USER_CODE)
    subprocess.run(
        ["g++", "-std=c++17", "-Wall", "-Wextra", "-Werror", "user.cpp"], cwd=command.folder, check=True
    )
    assert subprocess.check_output([command.folder / "a.out"], text=True) == "7:tuned 25:tuned 7:known 2"


@pytest.mark.parametrize(
    ("cause", "names"),
    [
        ("not a name", ["", "a::", "::a", "a:b", "a:::b", "3d", "a-b", "caf\u00e9"]),
        ("keyword", ["class", "my::new", "and", "co_await", "typeof", "true"]),
        ("reserved", ["std", "my::std", "_mine", "my::_Tiles", "a__b", "__cplusplus"]),
        ("macro", ["NULL", "my::EOF", "errno", "linux"]),
        ("global", ["time", "clock::tiles", "size_t", "tm", "FILE", "abs", "main"]),
    ],
)
def test_a_namespace_that_would_not_compile_is_refused(command, cause, names):
    for name in names:
        assert cause in command.refusal("configs", "--header", "a.hpp", "--namespace", name), name


@pytest.mark.skipif(not shutil.which("g++"), reason="no C++ compiler")
def test_other_namespaces_compile(command):
    names = [
        "GEMM",
        "my::time",
        "my::_tiles",
        "f16",
        "Shape",
        "Tuner::Config",
        "vector",
        "assert",
        "final",
        "quot",
    ]
    for index, name in enumerate(names):
        command("configs", "--level", "1", "--header", f"{index}.hpp", "--namespace", name)
    source = "".join(
        f'#include "{index}.hpp"\nstatic_assert({name}::f16::kCount);\n' for index, name in enumerate(names)
    )
    compiler = ["g++", "-std=gnu++17", "-fsyntax-only", "-x", "c++", "-"]
    done = subprocess.run(compiler, input=source, cwd=command.folder, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
