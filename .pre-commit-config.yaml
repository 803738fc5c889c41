# The hooks use the tools of the active environment: pip install -e ".[dev]"
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --force-exclude
        language: unsupported
        types_or: [python, pyi]
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: unsupported
        types_or: [python, pyi, markdown]
      - id: mypy
        name: mypy
        entry: mypy
        language: unsupported
        files: ^(sf3d_jax/|pyproject\.toml$)
        pass_filenames: false
      - id: lint-imports
        name: lint-imports
        entry: lint-imports
        language: unsupported
        files: ^(sf3d_jax/|pyproject\.toml$)
        pass_filenames: false
