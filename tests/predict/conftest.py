import json

import pytest


@pytest.fixture
def infer(cli):
    """Run mc-infer with few samples and a fixed seed. With --json, return what it printed, parsed."""

    def run(*arguments):
        outcome = cli("mc-infer", "--seed", 3, "--samples", 8, *arguments)
        assert outcome.status == 0, outcome.err
        return json.loads(outcome.out) if "--json" in arguments else outcome

    return run
