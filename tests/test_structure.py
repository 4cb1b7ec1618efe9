"""Each thing is decided in one place."""

import ast
import inspect
from pathlib import Path

import pytest
import typer.main

import onnxdrop
from onnxdrop import cli, tasks
from onnxdrop.cli.app import app
from onnxdrop.options import FLAGS
from onnxdrop.options.declaring import flag_of, names_in
from onnxdrop.options.sampling import Sampling

TREES = {
    f"{package.__name__}/{path.relative_to(folder).as_posix()}": ast.parse(path.read_text(encoding="utf-8"))
    for package in (onnxdrop, cli)
    for folder in [Path(package.__file__).parent]
    for path in folder.rglob("*.py")
}


def found(kind, test):
    return {
        (name, node.lineno)
        for name, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, kind) and test(node, name)
    }


def files(places):
    return {name for name, _ in places}


def test_no_module_reads_anothers_private_fields():
    own = {
        name: {getattr(node, "name", None) or getattr(node, "id", None) for node in ast.walk(tree)}
        | {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
        for name, tree in TREES.items()
    }

    def is_foreign(node, name):
        is_private = node.attr.startswith("_") and not node.attr.endswith("__")
        is_not_ours = ast.unparse(node.value) in ("self", "cls", "super()", "onnxruntime.capi")
        return is_private and not is_not_ours and node.attr not in {*own[name], "_replace", "_asdict", "_fields"}

    assert not found(ast.Attribute, is_foreign)


def test_no_module_outside_tasks_names_a_task():
    def names_one(node, name):
        sides = [each for side in (node.left, *node.comparators) for each in getattr(side, "elts", [side])]
        return "task" in ast.unparse(node) and any(getattr(each, "value", None) in tasks.NAMES for each in sides)

    def imports_one(node, name):
        return node.module in {f"onnxdrop.tasks.{each}" for each in tasks.NAMES}

    places = found(ast.Compare, names_one) | found(ast.ImportFrom, imports_one)
    assert places
    assert not {place for place in places if not place[0].startswith("onnxdrop/tasks/")}


def test_a_task_is_a_file():
    assert {path.stem for path in Path(tasks.__file__).parent.glob("[!_]*.py")} == set(tasks.NAMES)


@pytest.mark.parametrize(
    ("called", "callers"),
    [
        ("predict", ["predict/loop.py"]),
        ("resolve", ["predict/calibration.py", "predict/exporting.py", "predict/predictor.py"]),
        ("Opened", ["data/source.py"]),
        ("content_ids", ["predict/predictor.py"]),
    ],
)
def test_one_loop_samples_one_function_resolves_and_one_opens(called, callers):
    def calls(node, name):
        return ast.unparse(node.func).rpartition(".")[2] == called and node.args

    assert files(found(ast.Call, calls)) == {f"onnxdrop/{name}" for name in callers}


@pytest.mark.parametrize("name", names_in(Sampling))
def test_a_sampling_option_is_a_flag_and_a_keyword_by_its_declaration_alone(name):
    commands = typer.main.get_command(app).commands
    for command in ("mc-infer", "select"):
        (flag,) = (each for each in commands[command].params if flag_of(name) in each.opts)
        assert flag.help.startswith(FLAGS[name].help)
    for function in (onnxdrop.MonteCarlo, onnxdrop.infer, onnxdrop.select, onnxdrop.ray.sample):
        assert name in inspect.signature(function).parameters
