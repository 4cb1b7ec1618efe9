from dataclasses import asdict

from .. import options
from ..console import JsonFlag, notice, say, say_json, say_table
from ..dropouts import counted, say_dropouts


def command(model: options.Model, json: JsonFlag = False) -> None:
    """List a model's dropouts, and the sites where one could go."""
    from onnxdrop.passes.inspect import inspect

    found = inspect(model)
    survey = found.survey
    if json:
        deleted = set(map(id, found.deleted_by_onnxruntime))
        dropouts = [{**asdict(each), "deleted_by_onnxruntime": id(each) in deleted} for each in found.dropouts]
        say_json(
            {
                "model": str(model),
                "dropouts": dropouts,
                "training_batch_norms": found.training_batch_norms,
                "family": survey.family,
                "sites": [{"kind": each.kind, "block": each.block, "tensor": each.tensor} for each in survey.sites],
                "shares": [{"spec": each.spec, "sites": each.sites, "work": each.work} for each in survey.shares],
                "notices": survey.notices,
            }
        )
    else:
        say(counted(len(found.dropouts), "dropout"))
        if found.dropouts:
            say_dropouts(found.dropouts)
        say(f"\n{counted(len(survey.sites), 'site')} for new dropout (family: {survey.family})")
        if survey.sites:
            say_table(
                ("kind", "block", "tensor"),
                ((each.kind, "" if each.block is None else each.block, each.tensor) for each in survey.sites),
            )
        if survey.shares:
            say()
            say_table(
                ("--sites", "new nodes", "work that is random"),
                (
                    (each.spec, each.sites, "unknown" if each.work is None else f"{each.work:.1%}")
                    for each in survey.shares
                ),
            )
    for text in survey.notices:
        notice(text)
    if found.training_batch_norms:
        notice(
            f"{found.training_batch_norms} BatchNormalization in training mode: a row's result depends on its batch. "
            "`onnxdrop strip --force` and `onnxdrop enable` freeze them."
        )
    if doomed := found.deleted_by_onnxruntime:
        notice(
            f"onnxruntime silently deletes {counted(len(doomed), 'dropout')} that can be active, such as "
            f"{doomed[0].name!r}, when it loads this model. `onnxdrop enable` makes them run.",
            "warning",
        )
