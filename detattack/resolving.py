"""From the flat options to typed settings. It happens once, at an entry point."""

import re
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from torch import nn

from detattack.core.attack import Plan, refuse_unread, resolve
from detattack.core.defences import Defence
from detattack.core.user_code import blaming, imported, short_name
from detattack.detection.adapters import EVERY_MODEL_SETTINGS, LOADERS, family
from detattack.detection.attacks import ATTACKS, DEFAULT, USUAL_EPS
from detattack.errors import InputError, flag
from detattack.options import HARDENING_EPOCHS, HARDENING_EPS, MODEL_SETTINGS, Options
from detattack.runs.condition import AUTO
from detattack.settings import AttackSettings, DataSettings, HardeningSettings, Model, RunSettings, Scoring


def attack_settings(options: Options) -> AttackSettings:
    """The options that the attacks read."""
    same = {field.name: getattr(options, field.name) for field in fields(AttackSettings) if field.name != "severity"}
    return AttackSettings(severity=next(iter(options.severity), None), **same)


def data_settings(options: Options, *, chips: bool) -> DataSettings:
    """The options that say which images to read. For `chips`, `imgsz` is their crop."""
    assert options.data is not None
    same = {field.name: getattr(options, field.name) for field in fields(DataSettings) if hasattr(options, field.name)}
    return DataSettings(path=options.data, crop=options.imgsz if chips else None, **same)


def run_settings(options: Options, models: Sequence[Model], *, chips: bool) -> RunSettings:
    """The settings of a run. `models` are those of the `model` and `victim` options, in that order, resolved."""
    return RunSettings(
        models=tuple(models[: len(options.model)]),
        victims=tuple(models[len(options.model) :]),
        surrogates=options.surrogates,
        data=data_settings(options, chips=chips),
        fit_data=options.fit_data,
        saved_images=options.images,
        attacks=options.attack,
        budgets=options.eps,
        severities=options.severity,
        keep_all=options.keep_all,
        defences=options.defence,
        attack=replace(attack_settings(options), severity=None),
        scoring=Scoring(conf=options.conf, classes=options.classes, protocol=options.protocol),
        batch=options.batch,
        out=options.out,
        quiet=options.quiet,
    )


def hardening_settings(options: Options) -> HardeningSettings:
    """The settings of `harden`, with its defaults filled in."""
    if max(map(len, (options.model, options.attack, options.eps))) > 1:
        raise InputError("harden takes one --model, one --attack and one --eps")
    if not (eps := next(iter(options.eps), HARDENING_EPS)):
        raise InputError("--eps 0 leaves nothing to harden against; the least is 1/255")
    plan, data = single_plan(options), data_settings(options, chips=False)
    # One sign step reaches every corner of a budget of one grey level. In a larger one a model learns to dodge it.
    usual_steps = (1 if eps < 2 * HARDENING_EPS else 2) if "steps" in plan.attack.reads else None
    val = DataSettings(
        path=options.val or data.path,
        split=options.val_split,
        image_root=options.val_image_root or (data.image_root if options.val in (None, data.path) else None),
        sample=options.val_sample,
        full_scale=options.full_scale,
        seed=options.seed,
    )
    return HardeningSettings(
        model=detector_models(options, built(options.model))[0],
        data=data,
        val=val,
        attack=plan.name,
        eps=eps,
        steps=options.steps or usual_steps,
        epochs=options.epochs or HARDENING_EPOCHS,
        **{name: getattr(options, name) for name in ("lr", "ratio", "distil", "batch", "seed", "out", "quiet")},
    )


def single_plan(options: Options, defence: Defence | None = None) -> Plan:
    """The one detector attack of an `Attacker`, a hook or a trainer, which knows of `defence`."""
    if max(map(len, (options.attack, options.eps, options.severity, options.defence))) > 1:
        raise InputError("give one attack, eps, severity and defence here; several need a run (attack_detector)")
    name = next(iter(options.attack), DEFAULT)
    if name == AUTO or resolve(ATTACKS, name).fit:
        raise InputError(f"{name} works on a whole data set, so it needs a run (attack_detector)")
    attack, settings = resolve(ATTACKS, name), attack_settings(options)
    refuse_unread(settings, [name], [attack])
    return Plan(name, attack, attack.budget(options.norm, next(iter(options.eps), None), USUAL_EPS), settings, defence)


def built(models: Sequence[Model]) -> list[Model]:
    """The models, with each `FILE.py:NAME` replaced by what it names, or by what that returns. Each is built once."""
    specs = dict.fromkeys(model.source for model in models if isinstance(model.source, str) and _is_code(model.source))
    made = {spec: _build(spec) for spec in specs}
    results = []
    for model in models:
        if isinstance(model.source, str) and model.source in made:
            own = {name: value for name, value in vars(model).items() if value is not None and name != "source"}
            model = replace(made[model.source], **own)
        results.append(model)
    return results


def _is_code(source: str) -> bool:
    return re.search(r"\.py:\w+$", source) is not None


def _build(spec: str) -> Model:
    made = imported(spec, "model")
    if callable(made) and not isinstance(made, nn.Module) and family(Model(made)) is None:
        with blaming(f"model {spec}: failed when it was called"):
            made = made()
    (model,) = Options.of("det", {"model": [made]}).model
    return replace(model, name=model.name or short_name(spec).rpartition(":")[2])


def classifier_models(options: Options, models: Sequence[Model]) -> list[Model]:
    """Classifiers take their preprocessing from their checkpoint or `Classifier`, so they have few settings."""
    for model in models:
        own = (name for name in MODEL_SETTINGS if getattr(model, name) is not None)
        if foreign := [name for name in own if name not in ("class_map", "precision")]:
            raise InputError(
                f"{foreign[0]} is a detector's setting; a classifier's Model takes only name, class_map and precision"
            )
    return [
        replace(
            model,
            class_map=model.class_map or options.class_map or None,
            precision=model.precision or options.precision,
        )
        for model in models
    ]


def detector_models(options: Options, models: Sequence[Model]) -> list[Model]:
    """Each model with its own settings and, where it has none, the run's.

    A run's setting goes to the models that read it. It is an error only if none does.
    """
    models = _with_configs(models, options.config)
    shared = {name: getattr(options, name) for name in MODEL_SETTINGS if name != "config"}
    shared = {name: value for name, value in shared.items() if value is not None and value is not False and value != ()}
    resolved, unread = [], set(shared)
    for model in models:
        kind = family(model)
        readable = {*EVERY_MODEL_SETTINGS, *LOADERS[kind].settings} if kind else set(MODEL_SETTINGS)
        if foreign := [name for name in MODEL_SETTINGS if getattr(model, name) is not None and name not in readable]:
            raise InputError(f"{foreign[0]} has no effect on a model of the {kind} family")
        unread -= readable
        inherited = {name: value for name, value in shared.items() if name in readable and getattr(model, name) is None}
        resolved.append(replace(model, **inherited))
    if unread:
        kinds = " or ".join(dict.fromkeys(str(family(model)) for model in models))
        raise InputError(f"{flag(min(unread))} has no effect on a model of the {kinds} family")
    return resolved


def _with_configs(models: Sequence[Model], configs: Sequence[Path]) -> list[Model]:
    """The configs go, in order, to the `.pth` files and to live mmdet models that carry none."""

    def key(model: Model) -> Any:
        return Path(model.source).resolve() if isinstance(model.source, str) else id(model.source)

    def takes_config(model: Model) -> bool:
        if isinstance(model.source, str):
            return not model.config and model.source.lower().endswith(".pth")
        return not model.config and hasattr(model.source, "data_preprocessor") and not hasattr(model.source, "cfg")

    takers = [key(model) for model in models if takes_config(model) or len(models) == 1]
    if configs and (not takers or len(configs) not in (1, len(takers), len(set(takers)))):
        raise InputError(
            f"{len(configs)} configs for {len(takers)} mmdet checkpoints: give one --config for each .pth file"
        )
    paired = dict(zip(takers if len(configs) == len(takers) else dict.fromkeys(takers), [*configs] * len(takers)))
    return [replace(model, config=model.config or paired.get(key(model))) for model in models]
