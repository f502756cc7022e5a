"""mirepr embed and mirepr probe"""

from pathlib import Path
from typing import Annotated

import typer

from mirepr.cli.console import Data, Device, Json, Overwrite, Seed, Workers, refuse_to_replace, show, working

_MODEL = "A run's folder, an encoder's .safetensors file, or a timm model's name"
Pretrained = Annotated[bool, typer.Option(help="For a timm model: use its published weights, not random ones.")]
ImageSize = Annotated[int | None, typer.Option(help="For a timm model: its input's side.", show_default="its own")]


def embed(
    model: Annotated[str, typer.Argument(help=f"{_MODEL}.")],
    out: Annotated[Path, typer.Option(help="The .npz file to write.", metavar="FILE")],
    data: Data = None,
    pretrained: Pretrained = True,
    image_size: ImageSize = None,
    seed: Seed = 0,
    device: Device = "auto",
    workers: Workers = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Save each image's features, with its label and its file's name."""
    with working():
        refuse_to_replace(out, ".npz", overwrite)
        from mirepr.data import load_images
        from mirepr.evaluation.embedding_files import save_embeddings
        from mirepr.models.lookup import find_encoder

        encoder = find_encoder(model, pretrained=pretrained, image_size=image_size, seed=seed, device=device)
        summary = save_embeddings(encoder, load_images(data, image_size=encoder.image_size), out, workers)
    show({**summary, "file": str(out)}, json)


def probe(
    model: Annotated[str, typer.Argument(help=f"{_MODEL}; or an .npz file of embeddings.")],
    data: Data = None,
    k: Annotated[int | None, typer.Option(min=1, help="Neighbours that vote.")] = None,
    pretrained: Pretrained = True,
    image_size: ImageSize = None,
    seed: Seed = 0,
    device: Device = "auto",
    workers: Workers = None,
    json: Json = False,
) -> None:
    """Score an encoder's features with the kNN and linear probes. A run's data defaults to its own."""
    with working():
        from mirepr.data import load_images
        from mirepr.evaluation.embedding import embed_labelled, run_probes
        from mirepr.evaluation.embedding_files import load_labelled_embeddings
        from mirepr.models.lookup import find_encoder
        from mirepr.training.loop.run_folder import Run

        if model.lower().endswith(".npz"):
            if data is not None:
                raise ValueError(f"{model} holds embeddings already, so it takes no --data")
            arrays = load_labelled_embeddings(Path(model))
        else:
            encoder = find_encoder(model, pretrained=pretrained, image_size=image_size, seed=seed, device=device)
            if data is None and Path(model).is_dir():
                data = Run(model).data_source
            images = load_images(data, image_size=encoder.image_size).with_test_split()
            arrays = embed_labelled(encoder, images, workers)
        scores = run_probes(*arrays, seed=seed, k=k)
    show(scores, json)
