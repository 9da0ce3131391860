from tests import config_stub


def test_an_editor_sees_every_option_as_it_is_declared():
    assert config_stub.PATH.read_text() == config_stub.text(), "run `python -m tests.config_stub`"
