"""What every command does with a checkpoint that it should not trust."""

import sys
from pathlib import Path

import pytest
import torch

from capstan.__main__ import COMMANDS
from capstan.inference.trained import load


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.fixture(params=["eval", "generate", "export"])
def command(request, tmp_path, jsonl):
    extra = {
        "eval": f"data.path={jsonl('a.jsonl', ['Text.'])}",
        "generate": "prompt=a",
        "export": f"out={tmp_path}/out",
    }
    return [request.param, extra[request.param]]


def test_a_missing_truncated_or_foreign_checkpoint_is_refused(command, saved, refused, tmp_path):
    whole, bad, ran = saved().path, tmp_path / "bad.pt", tmp_path / "ran"

    def message():
        return refused(*command, f"checkpoint={bad}")

    assert "needs checkpoint=" in refused(*command)
    assert "holds no checkpoint" in refused(*command, f"checkpoint={tmp_path}")
    assert "does not exist" in message()
    bad.write_bytes(whole.read_bytes()[:-100])
    assert "truncated" in message()
    torch.save({"state_dict": {"weight": torch.ones(1)}}, bad)
    assert "not a Capstan checkpoint" in message()
    torch.save(torch.load(whole) | {"extra": Touch(ran)}, bad)
    assert "not a Capstan checkpoint" in message() and not ran.exists()
    for part, key in (("state_dict", "decoder.norm.weight"), ("capstan", "tokenizer"), ("capstan", "config")):
        content = torch.load(whole)
        del content[part][key]
        torch.save(content, bad)
        assert "not a whole Capstan checkpoint" in message()
    assert not (tmp_path / "out").exists()


def test_a_score_mod_is_imported_only_when_the_user_names_it(command, saved, capstan, refused, own_score_mod):
    checkpoint = f"checkpoint={saved(own_score_mod.changes).path}"
    own_score_mod.imported.unlink()
    del sys.modules["by_place"]
    message = refused(*command, checkpoint)
    assert not own_score_mod.imported.exists()
    if command[0] == "export":
        assert "LearnedAlibi" in message
    else:
        assert f"score_mod={own_score_mod.target}" in message
        assert refused(*command, checkpoint, "score_mod=torch.nn.Identity") == message
        assert capstan(*command, checkpoint, f"score_mod={own_score_mod.target}").out
        assert own_score_mod.imported.exists()
        assert "trust=by_place" in message and capstan(*command, checkpoint, "trust=[other,by_place]").out
        assert "trust=[by,by_place]" in refused(*command, checkpoint, "trust=by")


def test_best_opens_the_best_checkpoint(saved, capstan, refused, tmp_path):
    folder = tmp_path / "run" / "checkpoints"
    folder.mkdir(parents=True)
    best, last = saved({"layers": 1}).path, saved({"layers": 3}).path
    last.rename(folder / "last.ckpt")
    command = ["generate", "prompt=a", "max_new_tokens=1", "best=true"]
    assert "best.ckpt" in refused(*command, f"checkpoint={folder.parent}")
    assert "best=true" in refused(*command, f"checkpoint={best}")
    best.rename(folder / "best.ckpt")
    assert [load(folder.parent, best=asked).trained_as.layers for asked in (True, False)] == [1, 3]


@pytest.mark.parametrize("name", ["eval", "generate", "chat", "export", "report"])
def test_help_and_the_manual_list_every_key(name, capstan, capsys):
    with pytest.raises(SystemExit) as stop:
        capstan(name, "--help")
    page = Path(__file__).parents[2] / "docs" / f"{name.replace('chat', 'generate')}.md"
    shown, manual = capsys.readouterr().out, page.read_text()
    assert stop.value.code == 0
    for key in sys.modules[f"capstan.commands.{name}"].KEYS:
        assert f"  {key}" in shown and f"`{key}`" in manual


def test_the_commands_are_listed(capstan, refused):
    for name in COMMANDS:
        assert name in capstan().out and name in refused("evaluate")


def test_a_checkpoint_of_format_version_1_still_works(command, capstan):
    assert capstan(*command, f"checkpoint={Path(__file__).parents[1] / 'runs' / 'format_v1'}").out.strip()
