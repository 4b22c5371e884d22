"""Starting a project from a recipe, as a user with local models would."""

import yaml


def start(project, recipe, source, *flags, **models):
    """`init --recipe`, and then only the `model:` of each named encoder is changed."""
    call = project.cli("init", source, "--recipe", recipe, *flags)
    assert call.status == 0, call.err
    assert "warning" not in call.out
    project.spec = spec = yaml.safe_load(project.file.read_text())
    encoders = spec.get("text_embeddings", {}) | spec.get("image_embeddings", {})
    for name, model in models.items():
        encoders[name]["model"] = model
    return project.configure()


def run(project):
    return project.cli("run", "pipeline.yaml", "--json").json()


def stamps(folder, pattern="*"):
    """For each file, what changes when it is written again."""
    return {
        path.relative_to(folder).as_posix(): (path.stat().st_ino, path.stat().st_mtime_ns)
        for path in folder.rglob(pattern)
        if path.is_file()
    }


def changed(before, after):
    """The files that were written, added or removed between two `stamps`."""
    return {name for name in before | after if before.get(name) != after.get(name)}
