import pytest


@pytest.fixture(autouse=True)
def _empty_store(profiles):
    pass


@pytest.fixture(scope="session")
def learned_once():
    return {}


@pytest.fixture
def settled(profiles, learned_once, models):
    """Gives a model whose next check is some queues away. Its file is made once, and copied."""
    from support.speed_up import queues, sped_up

    model, folder = models.shared_model("flux"), profiles / "speed_up"
    if not learned_once:
        queues(sped_up(model), 5)
        learned_once.update({path.name: path.read_bytes() for path in folder.glob("*.json")})
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in learned_once.items():
        (folder / name).write_bytes(content)
    return model
