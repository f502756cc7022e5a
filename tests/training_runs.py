"""Very small runs of `train`."""

import csv

import torch
from safetensors.torch import load_file

import mirepr

SMALL = {"encoder": "convnet", "encoder_options": {"channels": (8, 16), "strides": (2, 2)}}
QUICK = {"batch_size": 12, "epochs": 3, "views": 2, "optimizer": "adamw", "device": "cpu", "progress": False}


def train(data, out, **options):
    return mirepr.train(data, out=out, **{**({} if "encoder" in options else SMALL), **QUICK, **options})


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def read_log(run):
    rows = csv.DictReader(run.log_file.read_text().splitlines())
    return [{name: float(value) for name, value in row.items()} for row in rows]


def assert_same_weights(first, second):
    torch.testing.assert_close(load_file(first.encoder_file), load_file(second.encoder_file), rtol=0, atol=0)
