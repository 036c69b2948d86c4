import pytest

from tests.support.notebook import run_notebook
from tests.support.project import Project

TINY = """
recipe["model"] = {{"base": "{}"}}
recipe["train"] |= {{"steps": 60, "learning_rate": 0.01, "lora": None, "validate_every": 0}}
recipe["promote"]["grammar_only"] = True
recipe["check"] = {{"scenarios": 64, "turns": 2000}}
"""


@pytest.mark.xdist_group("notebook")
def test_the_notebook_reaches_a_champion_that_another_process_reproduces(tmp_path, tiny):
    project = Project(tmp_path, tiny())
    project.run_arguments()
    notebook = run_notebook(tmp_path, TINY.format(tiny()), **project.environment)
    shown = [
        output.data for cell in notebook.cells for output in cell.get("outputs", ()) if "execution_count" in output
    ]
    assert any("<b>Promoted: version 1 beats the base model by " in output.get("text/html", "") for output in shown)
    assert shown[-1]["text/plain"].startswith("""'{"team": """)

    (project.home / "inputs").rename(tmp_path / "lost")
    steps = project.cli("reproduce", "models:/router@champion", "--json").json["steps"]
    assert {step["status"] for step in steps.values()} == {"identical"}
