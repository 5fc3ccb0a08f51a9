import pytest
import yaml


@pytest.fixture
def recipe(llama, tmp_path):
    """Writes recipe.yaml for the tiny model. A section set to None is left out."""

    def write(**sections):
        defaults = {
            "model": str(llama),
            "eval": {"tasks": ["fidelity"], "limit": 6, "context": 64},
            "gates": [{"metric": "fidelity.kl", "max": 5}],
        }
        content = {key: value for key, value in (defaults | sections).items() if value is not None}
        (path := tmp_path / "recipe.yaml").write_text(yaml.safe_dump(content, sort_keys=False))
        return path

    return write
