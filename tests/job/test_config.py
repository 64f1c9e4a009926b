import inspect
from dataclasses import fields

import pytest

from sparkopt import Trainer
from sparkopt.job.cli import main
from sparkopt.job.config import Config, EarlyStoppingConfig, TrainerConfig
from sparkopt.job.parsing import load_config
from sparkopt.job.trainer_setup import check_config
from tests.conftest import ROOT


def configured(*settings):
    return load_config(Config, None, settings)


def test_settings_override_the_file_in_order(tmp_path):
    path = tmp_path / "job.toml"
    path.write_text(
        "[trainer]\nepochs = 3\nseed = 4\n[optimizer]\nname = 'sgd'\nlr = 1", "utf-8-sig"
    )
    config = load_config(Config, str(path), ["trainer.epochs=5", "trainer.epochs=6"])
    assert (config.trainer.epochs, config.trainer.seed) == (6, 4)
    assert (config.optimizer.name, config.optimizer.options) == ("sgd", {"lr": 1})


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("data.label=2007", "2007"),
        ("data.label=true", "true"),
        ("data.label=a=b", "a=b"),
        ('data.exclude=["a,b", "c"]', ("a,b", "c")),
        ("data.exclude=[a,2007]", ("a", "2007")),
        ("data.exclude=body mass", ("body mass",)),
        ("data.standardize=False", False),
        ("trainer.timeout=60", 60.0),
        ("trainer.early_stopping=3", 3),
        ("trainer.early_stopping.patience=3", EarlyStoppingConfig(3)),
        ("trainer.pad.tokens=-100", {"tokens": -100}),
        ("read.separator=,", ","),
        ("read.types.a.b=string", {"a.b": "string"}),
        ('read.types."zip code"=string', {"zip code": "string"}),
        ("read.options.versionAsOf=3", {"versionAsOf": 3}),
    ],
)
def test_a_setting_reads_as_the_type_of_its_key(setting, expected):
    table, key = setting.partition("=")[0].split(".")[:2]
    assert getattr(getattr(configured(setting), table), key) == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("trainer.epoch=3", "did you mean 'trainer.epochs'"),
        ("traner.epochs=3", "did you mean 'trainer'"),
        ("epochs=3", "did you mean 'trainer.epochs'"),
        ("trainer.engine=barier", "did you mean 'barrier'"),
        ("trainer.epochs=2.5", "trainer.epochs must be a whole number"),
        ("trainer.epochs=true", "trainer.epochs must be a whole number"),
        ("trainer.epochs=0", "must be above 0"),
        ("trainer.epochs", "key=value"),
        ("trainer.early_stopping.mode=max", "patience is missing"),
        ("trainer.early_stopping.patience=x", "patience must be a whole number"),
        ("trainer.loss=torch.nn.functional:l1_los", "did you mean 'l1_loss'"),
        ("data.validation_fraction=nan", "between 0 and 1"),
        ("optimizer.name=adam", "did you mean 'adamw'"),
        ("optimizer.name=bmuf optimizer.sync_itr=5", "did you mean 'sync_iter'"),
        ("optimizer.lr=fast", "lr must be a number"),
        ("optimizer.name=kfac schedule.kfac.damping_alfa=2", "did you mean 'damping_alpha'"),
        ("schedule.kfac.damping_alpha=2", 'needs optimizer.name = "kfac"'),
        ("schedule.power=2", 'needs schedule.name = "poly"'),
        ("output.mlflow_experiment=a", "needs output.mlflow = true"),
        ("output.mlflow=true output.mlflow_experiment=", "mlflow_experiment must be a name"),
        ("model.name=MLP", "did you mean 'mlp'"),
        ("model.hiden=[3]", "did you mean 'hidden'"),
        ("model.hidden=[3,0]", "must be above 0"),
        ("model.name=lstm", "go together"),
        ("model.name=no_such_module:build", "no module 'no_such_module'"),
        ("trainer.max_steps=0", "trainer.max_steps must be above 0"),
        ("trainer.ema_decay=1", "trainer.ema_decay must be from 0"),
        ("trainer.pad.tokens=x", "trainer.pad.tokens must be a"),
        ("trainer.pad.tokens=0", "trainer.pad needs your own model"),
        ("trainer.pad.tokens=0 trainer.collate_fn=a:b", "does its own padding"),
        ("trainer.pad.tokens=0 data.prepare=true", "remove data.prepare"),
        ("trainer.collate_fn=a:b data.numeric=x", "data.numeric has no meaning"),
        ("trainer.loss=model", "needs your own model"),
        ("data.task=custom", "needs your own model"),
        ("data.prepare=false", "needs your own model"),
        ("data.task=language data.path=a.txt trainer.pad.x=0", "trainer.pad has no meaning"),
        ("schedule.warmup_steps=5 schedule.warmup_epochs=1", "set twice"),
        ("schedule.warmup_steps=5 trainer.scheduler_interval=epoch", "warmup_steps needs"),
        ("optimizer.parts=[{name='sgd',parameters='*',lr=-1}]", "Invalid learning rate"),
        ("optimizer.part=[]", "did you mean 'parts'"),
        ("text.sequence_length=5", 'needs data.task = "language"'),
        ("data.task=language", "name a file with --data"),
        ("data.task=language data.path=a.txt data.label=x", "data.label has no meaning"),
    ],
)
def test_a_fault_is_one_line_before_spark_starts(settings, message, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    status = main(["train", *(f"--set={setting}" for setting in settings.split())])
    out, err = capsys.readouterr()
    assert status == 2
    assert message in err
    assert (out, err.count("\n"), list(tmp_path.iterdir())) == ("", 1, [])


def test_data_given_as_the_config_is_explained(tmp_path, capsys):
    (tmp_path / "rows.csv").write_text("a,b\n1,2\n")
    assert main(["train", str(tmp_path / "rows.csv")]) == 2
    assert "goes after --data" in capsys.readouterr().err


def test_every_trainer_argument_is_reachable():
    other_tables = {"model", "optimizer", "preconditioner", "scheduler"}
    from_data = {"features", "label", "weight"}
    arguments = set(inspect.signature(Trainer).parameters) - other_tables - from_data
    arguments |= set(inspect.signature(Trainer.fit).parameters) - {"self", "df", "validation"}
    assert arguments | {"build_on_workers"} == {field.name for field in fields(TrainerConfig)}


@pytest.mark.parametrize("name", ["lars", "bmuf", "kfac", "novograd", "ntasgd"])
def test_each_recipe_is_valid_and_names_its_algorithm(name):
    config = load_config(Config, str(ROOT / "conf" / f"{name}.toml"), ["data.path=rows"])
    check_config(config)
    assert config.optimizer.name == name


@pytest.mark.parametrize("path", sorted(ROOT.glob("conf/claims/*")), ids=lambda path: path.stem)
def test_each_recipe_of_a_claim_is_valid(path, monkeypatch):
    monkeypatch.chdir(ROOT)
    config = load_config(Config, str(path), [])
    check_config(config)
    assert config.optimizer.name in path.stem.split("-")
