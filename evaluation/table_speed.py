"""The time that `read_table` takes beside pandas, and the memory that it adds for each format.

Memory is the growth of a fresh process's peak resident size, which needs Linux.

    python evaluation/table_speed.py [--megabytes 200] [--only csv|formats]
"""

import argparse
import gzip
import io
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

from mirepr.data.tables.reading import read_table
from mirepr.messages import silenced

RANDOM = np.random.default_rng(0)
# Each kind of file, as a block of rows, the format of its numbers, and the format of its ids.
CSV_FILES = {
    "768 floats and an id": (lambda: RANDOM.normal(size=(500, 768)), "%.9g", "doc-{}"),
    "784 pixels": (lambda: RANDOM.integers(256, size=(500, 784)) * (RANDOM.random((500, 784)) < 0.2), "%d", None),
    "20 floats and an id": (lambda: RANDOM.normal(size=(5000, 20)), "%.6f", "{}"),
    "4 short floats and an id": (lambda: RANDOM.normal(size=(20000, 4)), "%.4f", "u{}"),
}


def write_csv(path, make_block, number_format, id_format, megabytes):
    block, text = make_block(), io.StringIO()
    np.savetxt(text, block, number_format, ",")
    lines, rows = text.getvalue().splitlines(keepends=True), 0
    with path.open("w") as file:
        file.write("id," * bool(id_format) + ",".join(f"x{column}" for column in range(block.shape[1])) + "\n")
        while file.tell() < megabytes * 1e6:
            ids = [f"{id_format.format(rows + row)}," if id_format else "" for row in range(len(lines))]
            file.write("".join(map(str.__add__, ids, lines)))
            rows += len(lines)


def write_formats(folder, megabytes):
    """The same features in each format. Those that are slow to write get a part of the rows."""
    import safetensors.numpy
    import scipy.io

    features = RANDOM.normal(size=(int(megabytes * 1e6 / 4 / 256), 256)).astype(np.float32)
    unused = np.zeros((4 * len(features), 256), np.float32)
    np.savez(folder / "beside-a-larger-array.npz", x=features, unused=unused)
    safetensors.numpy.save_file({"x": features, "unused": unused}, folder / "beside-a-larger-array.safetensors")
    scipy.io.savemat(folder / "beside-a-larger-array.mat", {"x": features, "unused": unused})
    pd.DataFrame(features).add_prefix("x").to_parquet(folder / "columns.parquet")
    pd.DataFrame({"x": list(features)}).to_parquet(folder / "lists.parquet")
    lists = pd.DataFrame({"x": features[:200].tolist()})
    repeats = len(features) // 400
    (folder / "lists.jsonl").write_text(lists.to_json(orient="records", lines=True) * repeats)
    top, rows = pd.DataFrame(features[:200]).add_prefix("x").to_csv(index=False).encode().split(b"\n", 1)
    (folder / "columns.csv.gz").write_bytes(gzip.compress(top + b"\n") + gzip.compress(rows) * repeats)


def measure_memory(path, options):
    def megabytes(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = megabytes("VmRSS")
    with silenced():
        table = read_table(path, **options)
    added = megabytes("VmHWM") - before
    return added, table.features.nbytes / 1e6


def in_fresh_process(*arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pandas", "pyarrow.parquet", "scipy.io", "mirepr.data.tables.frames"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(measure_memory, *arguments).result()


def seconds(read, path):
    start = time.perf_counter()
    with silenced():
        read(path)
    return time.perf_counter() - start


def report_csv(folder, megabytes):
    print("| CSV file | mirepr, s | pandas, s | ratio | memory added ÷ file |")
    print("| --- " * 5 + "|")
    for name, recipe in CSV_FILES.items():
        write_csv(path := folder / "table.csv", *recipe, megabytes)
        readers = (read_table, pd.read_csv)
        ours, theirs = np.median([[seconds(read, path) for read in readers] for _ in range(3)], axis=0)
        memory = in_fresh_process(path, {})[0] * 1e6 / path.stat().st_size
        print(f"| {name} | {ours:.2f} | {theirs:.2f} | {ours / theirs:.2f} | {memory:.1f} |", flush=True)
        path.unlink()


def report_formats(folder, megabytes):
    print("| file | features, MB | memory added, MB |\n| --- | --- | --- |")
    write_formats(folder, megabytes)
    for path in sorted(folder.iterdir()):
        added, returned = in_fresh_process(path, {"features": "x"} if "beside" in path.name else {})
        print(f"| {path.name} | {returned:.0f} | {added:.0f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=200)
    parser.add_argument("--only", choices=["csv", "formats"])
    arguments = parser.parse_args()
    for name, report, share in (("csv", report_csv, 1), ("formats", report_formats, 0.5)):
        if arguments.only in (None, name):
            with tempfile.TemporaryDirectory() as scratch:
                report(Path(scratch), share * arguments.megabytes)
