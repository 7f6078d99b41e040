import pytest


@pytest.fixture
def declare(tmp_path):
    """Installs a one-module package, as pip would leave it, in the folder `declare.site`."""

    def declare(module, source, **entry_points):
        metadata = declare.site / f"{module}-1.0.dist-info"
        metadata.mkdir(parents=True)
        (metadata / "METADATA").write_text(f"Name: {module}\nVersion: 1.0\n")
        lines = [f"{name} = {module}:{target}\n" for name, target in entry_points.items()]
        (metadata / "entry_points.txt").write_text("".join(["[gpusched.providers]\n", *lines]))
        (declare.site / f"{module}.py").write_text(source)

    declare.site = tmp_path / "declared"
    return declare
