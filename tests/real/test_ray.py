import json
import os

import numpy as np
import pytest
from PIL import Image

import onnxdrop
from onnxdrop.data import ReadOptions
from onnxdrop.errors import SetupError
from onnxdrop.runtime.providers import cuda_problem
from tests import agreement, manual
from tests.calibration.examples import scenes, segmenter
from tests.card import folders
from tests.predict.models import DIGIT_ROWS, DIGITS
from tests.ray_cluster import local_cluster
from tests.tasks.test_texts import save

X = np.loadtxt(DIGIT_ROWS, np.float32, delimiter=",")


@pytest.fixture(scope="module")
def ray(tmp_path_factory):
    with local_cluster(tmp_path_factory.mktemp("home")) as ray:
        yield ray


def test_two_workers_give_the_single_process_result(ray):
    sampler = onnxdrop.MonteCarlo(DIGITS, seed=5, threads=1)
    wanted = sampler.run({"x": X}, range(len(X)))["logits"]
    order = np.random.default_rng(0).permutation(len(X))
    items = [{"row": at, "x": X[at], "name": f"scan {at}"} for at in order]
    dataset = ray.data.from_items(items, override_num_blocks=8)

    class Traced(onnxdrop.ray.Sampler):
        def __call__(self, batch):
            return super().__call__(batch) | {"worker": np.full(len(batch["row"]), os.getpid())}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("onnxdrop.predict.ray.Sampler", Traced)
        ray.data.DataContext.get_current().wait_for_min_actors_s = 120
        results = onnxdrop.ray.sample(dataset, sampler, workers=2, batch_size=16)
    rows = sorted(results.take_all(), key=lambda row: row["row"])
    assert len({row["worker"] for row in rows} - {os.getpid()}) == 2
    assert [row["name"] for row in rows] == [f"scan {at}" for at in range(len(X))]
    for name, values in wanted.fields().items():
        np.testing.assert_allclose([row[f"logits.{name}"] for row in rows], values, rtol=1e-4, atol=1e-4)


@pytest.mark.usefixtures("ray")
def test_the_example_in_the_manual(cli, capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manual.run(manual.examples(manual.ROOT / "docs" / "ray.md"), cli)
    alone = onnxdrop.MonteCarlo(DIGITS, seed=0).run({"x": X}, range(len(X)))["logits"]
    assert str(alone.entropy.argmax()) in capfd.readouterr().out.splitlines()


@pytest.mark.parametrize("case", agreement.cases())
def test_a_cluster_writes_the_commands_file(case, ray, cli, tmp_path):
    job = agreement.make(case, tmp_path)
    cells = enumerate(zip(*job.columns.values(), strict=True))
    items = [{"row": at, **dict(zip(job.columns, row, strict=True))} for at, row in cells]
    dataset = ray.data.from_items(items[::-1], override_num_blocks=2)
    onnxdrop.ray.infer(dataset, job.model, workers=1, batch_size=16, output=tmp_path / "ray.json", **job.keywords)
    assert cli("mc-infer", job.model, job.file, *job.flags, "-o", tmp_path / "command.json").status == 0
    found, wanted = (json.loads((tmp_path / name).read_text()) for name in ("ray.json", "command.json"))
    agreement.assert_same(found.pop("rows"), wanted.pop("rows"))
    assert found == wanted


def test_rows_are_read_from_files_with_a_worker_on_every_cpu(ray, tmp_path):
    import pyarrow as pa
    from pyarrow import parquet

    parquet.write_table(pa.table({"row": np.arange(len(X)), "x": list(X)}), tmp_path / "rows.parquet")
    sampler = onnxdrop.MonteCarlo(DIGITS, seed=5, threads=1)
    rows = onnxdrop.ray.sample(ray.data.read_parquet(tmp_path / "rows.parquet"), sampler, workers=3).take_all()
    found = [row["logits.entropy"] for row in sorted(rows, key=lambda row: row["row"])]
    np.testing.assert_allclose(found, sampler.run({"x": X}, range(len(X)))["logits"].entropy, atol=1e-6)


def test_picks_and_lists_equal_those_of_one_process(ray, tmp_path):
    sampler = onnxdrop.MonteCarlo(DIGITS, seed=5, threads=1)
    dataset = ray.data.from_items([{"row": at, "x": row} for at, row in enumerate(X)], override_num_blocks=4)
    wanted = onnxdrop.select(sampler, {"x": X}, 12, skip=range(100)).rows
    found = onnxdrop.ray.select(dataset, sampler, 12, workers=1, batch_size=50, skip=range(100))
    assert ([pick["row"] for pick in found.rows], found.notices) == ([pick["row"] for pick in wanted], ())

    sampler, texts = onnxdrop.MonteCarlo(save(tmp_path, "entities"), task="entities"), ["met", "in", "Ada in New York"]
    options = {"read_options": ReadOptions(tokenizer=str(tmp_path))}
    dataset = ray.data.from_items([{"row": at, "text": text} for at, text in enumerate(texts)])
    rows = onnxdrop.ray.sample(dataset, sampler, workers=1, batch_size=2, **options).take_all()
    wanted = onnxdrop.infer(sampler, {"text": texts}, **options).rows
    assert [list(row["entities"]) for row in sorted(rows, key=lambda row: row["row"])] == [
        r["entities"] for r in wanted
    ]


def test_a_folder_brings_its_task_tokenizer_and_labels(ray, tmp_path):
    config = {"architectures": ["OwnForTokenClassification"], "id2label": {"0": "O", "1": "B-X", "2": "I-X"}}
    folders.text_model(folders.with_vocabulary(folders.write(tmp_path, config=config)), pooled=False)
    for columns, field in (({"text": ["good film", "bad w1 w2 w3"]}, "entities"), (folders.IDS, "out.label")):
        ((name, cells),) = columns.items()
        dataset = ray.data.from_items([{"row": at, name: cell} for at, cell in enumerate(cells)])
        found, wanted = onnxdrop.ray.infer(dataset, tmp_path, workers=1), onnxdrop.infer(tmp_path, columns)
        assert any(row[field] for row in wanted.rows)
        assert ([row[field] for row in found.rows], found.notices) == ([row[field] for row in wanted.rows], ())


def test_images_of_different_sizes_get_their_calibrated_masks(ray, tmp_path):
    x, masks = scenes(30)
    calibration, paths = onnxdrop.calibrate(segmenter(), {"x": x}, masks, samples=3), []
    for at, size in enumerate([(8, 12), (8, 12), (4, 6), (8, 12), (5, 3)]):
        paths.append(str(tmp_path / f"{at}.png"))
        Image.fromarray(np.random.default_rng(at).integers(0, 256, (*size, 3), np.uint8)).save(paths[-1])
    sampler = calibration.monte_carlo(segmenter(), seed=1, row_keys="content")
    options = {"calibration": calibration, "read_options": ReadOptions(image_scale=0.02)}
    dataset = ray.data.from_items([{"row": at, "path": path} for at, path in enumerate(paths)])
    rows = onnxdrop.ray.sample(dataset, sampler, workers=1, batch_size=2, **options).take_all()
    wanted = onnxdrop.infer(sampler, paths, **options).rows
    for ours, theirs in zip(sorted(rows, key=lambda row: row["row"]), wanted, strict=True):
        assert ours["path"] == theirs["id"]
        for name in ("logits.probs", "logits.prediction_set", "logits.abstain"):
            np.testing.assert_allclose(ours[name], theirs[name], atol=1e-6)


@pytest.mark.skipif(cuda_problem() is None, reason="this machine has a working GPU")
@pytest.mark.parametrize(("device", "asked"), [("cuda", "num_gpus"), ("cuda:1", "runtime_env")])
def test_a_head_with_no_gpu_decides_the_rate_and_asks_for_workers_with_one(device, asked, ray, tmp_path, monkeypatch):
    job, map_batches, started = agreement.narrow_and_deep(tmp_path), ray.data.Dataset.map_batches, {}

    def spy(dataset, function, **options):
        return started.update(options) if isinstance(function, type) else map_batches(dataset, function, **options)

    monkeypatch.setattr(ray.data.Dataset, "map_batches", spy)
    dataset = ray.data.from_items([{"row": at, "x": row} for at, row in enumerate(job.columns["x"])])
    sampler = onnxdrop.MonteCarlo(job.model, device=device, precision="fast")
    onnxdrop.ray.sample(dataset, sampler, workers=1)
    assert started.keys() & {"num_gpus", "runtime_env"} == {asked}
    engine = ray.get(started["fn_constructor_args"][0]).engine
    wanted = onnxdrop.infer(job.model, job.columns).metadata["settings"]["rate"]
    assert (str(engine.device), engine.device.precision, engine.settings.rate) == (device, "float16", wanted)
    with pytest.raises(SetupError, match="cannot run on CUDA"):
        sampler.run(job.columns)
