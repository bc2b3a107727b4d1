"""What the history lists as a change of a server."""

from llmtop.engine.history.loads import Load, changes_among
from llmtop.engine.records.descriptions import ModelInfo
from llmtop.engine.records.header import ModelLoaded


def changes(*models, is_restart):
    loads = [
        Load(
            at_s,
            1,
            ModelLoaded(id=at_s, description=ModelInfo(name=name), flags=flags, pid=at_s, is_restart=is_restart),
        )
        for at_s, (name, flags) in enumerate(models, 1)
    ]
    return [(at_s, each.what, each.before, each.after) for at_s, each in changes_among(loads, str)]


def test_models_that_take_turns_hide_no_change_of_a_flag():
    small, large, longer = ("small", {"-c": "512"}), ("large", {"-c": "512"}), ("small", {"-c": "4096"})
    found = changes(small, large, small, large, longer, large, longer, is_restart=False)
    assert found == [(2, "model", "small", "large"), (5, "-c", "512", "4096")]


def test_a_server_that_is_started_with_its_earlier_model_has_changed():
    found = changes(("small", {}), ("large", {}), ("small", {}), is_restart=True)
    assert found == [(2, "model", "small", "large"), (3, "model", "large", "small")]
