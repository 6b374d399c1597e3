"""The tests' offline engine, with the codec that users get."""

from kvblend.config import Settings
from tests.utils.engines import start_offline_engine


def start_engine(model, settings=None, cost_profile=None, **arguments):
    settings = {"codec": Settings().codec} | (settings or {})
    return start_offline_engine(model, settings, cost_profile, **arguments)
